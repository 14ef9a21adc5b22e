"""Real jobs that a test can steer."""

from berth import JobSpec


def until_exists(file):
    """Return a shell command that ends once the file is there."""
    return f"until [ -e '{file}' ]; do sleep 0.05; done"


def shell(script, **fields):
    return JobSpec(["sh", "-c", script], **fields)


def too_large(**fields):
    """Return a job that stays queued."""
    return JobSpec(["true"], requests={"cpu": 100_000}, **fields)


def pod(name, script="true", cpu="10m"):
    container = {"name": "main", "command": ["sh", "-c", script], "resources": {"requests": {"cpu": cpu}}}
    spec = {"restartPolicy": "Never", "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def gang_pod(name, gang, size, annotations=None, **fields):
    marks = {"berth/gang": gang, "berth/gang-size": str(size), **(annotations or {})}
    return pod(name, **fields) | {"metadata": {"name": name, "annotations": marks}}
