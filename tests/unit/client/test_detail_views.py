"""What `get` shows of a job's Pod."""

import json
import random
import subprocess

from berth import _results
from berth.cli.jobs.views.details import shell_words
from berth.cli.jobs.views.jobs import print_story
from berth.cli.output import harmless
from berth_api.v1.job_pb2 import Job
from berth_submit.api.details import write_details


def test_a_shell_reads_any_shown_command_back_as_it_was():
    draw = random.Random(1)
    alphabet = "a7f é'\"\\$`!*~#;\n\r\t\x01\x1b\x7f\x9b\u202e\u2028"
    words = ["".join(draw.choices(alphabet, k=draw.randrange(8))) for _ in range(500)]
    line = shell_words(words)
    assert harmless(line) == line
    read_back = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert read_back.decode().split("\0")[:-1] == words


def test_each_container_is_shown_with_no_value_of_a_variable(capsys):
    main = {
        "name": "main",
        "image": "trainer:1",
        "args": ["--key=$(KEY)", "$$HOME"],
        "env": [{"name": "KEY", "value": "hunter2"}],
        "envFrom": [{"secretRef": {"name": "cloud"}}, "passed on unchecked"],
        "ports": [{"containerPort": 80, "hostPort": 8080}, {"containerPort": 53, "protocol": "UDP"}],
        "resources": {"limits": {"memory": "2Gi"}},
        "workingDir": "/data\x1b[2J",
    }
    pod = {
        "metadata": {"annotations": {"berth/keep": "out/**\nlog.txt", "berth/checkpoint": "true"}},
        "spec": {"containers": [main], "initContainers": [{"name": "setup", "image": "box", "command": ["true"]}]},
    }
    print_story(_results.job(Job(id="1", details=write_details(json.dumps(pod).encode()))))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[lines.index("Init container: setup") :] == [
        *("Init container: setup", "Command: true", "Image: box", "Folder: the image's"),
        *("Container: main", "Arguments: '--key=$(KEY)' '$HOME'", "Image: trainer:1", "Folder: /data\\x1b[2J"),
        *("Limits: memory=2Gi", "Ports: 8080:80/TCP, 53/UDP", "Variables: KEY, those of secret/cloud"),
        *("Keeps: 'out/**' log.txt", "Checkpoint: yes"),
    ]
