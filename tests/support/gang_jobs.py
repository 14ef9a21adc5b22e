"""Gangs of real processes, as users write them."""

import json

import berth


def submit_gang(client, size, container, annotations=None):
    """Submit an indexed Job that is marked as a gang, and return its id."""
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 60, "containers": [{"name": "main", **container}]}
    spec = {"completions": size, "parallelism": size, "completionMode": "Indexed", "template": {"spec": pod}}
    metadata = {"name": "ring", "annotations": {"berth/gang": "ring", **(annotations or {})}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec | {"backoffLimit": 0}}
    return client.submit_files(berth.Manifest(json.dumps(job))).ids[0]


def members_of(client, gang_id):
    return sorted(client.list(group=gang_id), key=lambda job: job.index)


def log_of(client, job_id):
    return b"".join(chunk.data for chunk in client.logs(job_id)).decode()
