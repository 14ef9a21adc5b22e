"""Job files, typed jobs and grids, as Submit reads them."""

import json

import msgspec
from google.protobuf.json_format import ParseDict

from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_core.jobspec.grids.placeholders import fill
from berth_core.jobspec.grids.sweeps import read_grid
from berth_core.jobspec.grids.values import size_of, values_at
from berth_core.jobspec.grids.written import parse_axis, parse_rows
from berth_core.model import Ability, Shape
from berth_core.syntax.steps import finish
from berth_core.syntax.yaml_json import load_documents
from berth_submit.intake.validation import Intake
from tests.fuzz.target import accepted, as_text, building, document_in, examples, in_the_manual, target
from tests.support.pod_cases import CONFINED, EVERY_RULE, ODD_BUT_VALID_RULES, pod

_JOBSPEC = "libs/berth_core/jobspec/**/*.py"
_DIGEST = "0" * 64
_ANNOTATED = pod(
    {
        "command": ["echo", "{a}", "$(B)"],
        "env": [
            {"name": "B", "value": "{b}"},
            {"name": "C", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ],
        "resources": {"requests": {"cpu": "500m"}, "limits": {"memory": "1Gi"}},
    },
    {
        "annotations": {
            "berth/priority": "7",
            "berth/retries": "2",
            "berth/gpu-share": "0.25",
            "berth/cluster-selector": "zone in (a,b)",
            "berth/host-constraints": "UniqueHostAttr(set=db, attribute=zone)",
            "berth/fitness": "bin-pack(cpu)",
            "berth/grid": "a=1,2",
            "berth/each": "b,c\n1,2\n",
            "berth/after": "12",
            "berth/hold": "true",
        }
    },
    initContainers=[{"name": "first", "image": "busybox:1", "args": ["{c}"], "resources": {"limits": {"cpu": 1}}}],
    overhead={"cpu": "10m"},
    activeDeadlineSeconds=60,
    volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
)
_WITH_POLICIES = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {"name": "policies"},
    "spec": {
        "completions": 4,
        "completionMode": "Indexed",
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [3]}}]},
        "successPolicy": {"rules": [{"succeededIndexes": "0,2-3", "succeededCount": 1}]},
        "template": {"spec": pod()["spec"]},
    },
}
_TEMPLATE = {
    "command": ["echo", "{a}"],
    "env": {"A": "b"},
    "requests": {"cpu": "1", "nvidia.com/gpu": "0.5"},
    "limits": {"memory": "1Gi"},
    "labels": {"team": "a"},
    "annotations": {"berth/fitness": "spread"},
    "nodeSelector": "zone=a",
    "tolerations": ["spot=yes:NoSchedule"],
    "priority": 5,
    "timeLimitSeconds": 60,
    "upload": _DIGEST,
    "keep": ["out/**"],
}


def _submit(request):
    """What is accepted must also survive being stored, and being filled in for a member."""
    jobs = Intake(["default"], "default").read(request, frozenset(Ability))
    with accepted():
        for position, template in enumerate(jobs.templates):
            assert msgspec.json.decode(msgspec.json.encode(template.shape), type=Shape) == template.shape
            if position in jobs.groups and (grid := jobs.groups[position].grid):
                json.loads(fill(template.pod, _last_member(grid)))


def _last_member(grid):
    last = size_of(grid.axes) - 1
    return values_at(grid.axes, dict(enumerate(grid.pieces)), [last])[last]


def _submit_file(data):
    _submit(SubmitJobsRequest(manifests=[{"filename": "job", "content": data, "uploads": {".": _DIGEST}}]))


@target(
    [
        *examples("jobs/*.yaml", "teams.yaml"),
        'a: &x {b: [1, 0x1f, 0o7, 1_000, 1.5e+3, ~]}\nc: {<<: *x, d: !!str 1}\n---\n- |\n  a\n- "\\u00e9"\n',
        '{"a": [1, -2.5e3, true, null, "\\ud83d\\ude00"], "b": {}}\n{"c": 0.12345678901234567890}',
        "a: b\r\n".encode("utf-16"),
    ],
    "libs/berth_core/syntax/*json*.py",
)
def yaml_and_json(data):
    for document in load_documents(data, "file"):
        if isinstance(document, dict | list):
            written = msgspec.json.Encoder(decimal_format="number").encode(document)
            assert len(json.loads(written)) == len(document)


@target(
    [
        *examples("jobs/*.yaml", "pipeline/*.yaml"),
        *in_the_manual("kind: (Pod|Job)"),
        _ANNOTATED,
        _WITH_POLICIES,
        {"apiVersion": "v1", "kind": "List", "items": [pod(), _WITH_POLICIES]},
    ],
    _JOBSPEC,
    is_document=True,
)
def job_files(data):
    _submit_file(data)


@target([EVERY_RULE, _ANNOTATED, *ODD_BUT_VALID_RULES, *CONFINED], _JOBSPEC, is_document=True)
def pod_rules(data):
    _submit_file(data)


@target(
    [
        {"jobs": [{"name": "a", "template": _TEMPLATE, "group": {"grid": [{"keys": ["a"], "values": ["1", "2"]}]}}]},
        {"jobs": [{"template": {"image": "a:1"}, "group": {"completions": 2, "gang": True, "topologyKey": "zone"}}]},
        {
            "requestId": "once",
            "jobs": [
                {"name": "a", "template": _TEMPLATE, "group": {"completions": 2, "backoffLimit": 1}, "hold": True},
                {"name": "b", "template": _TEMPLATE, "dependencies": [{"kind": 1, "jobs": ["a", "7"]}]},
                {"name": "c", "template": {"command": ["true"]}, "inputs": {"data": "b"}},
            ],
        },
    ],
    _JOBSPEC,
    is_document=True,
)
def typed_jobs(data):
    with building():
        request = ParseDict(document_in(data), SubmitJobsRequest(), ignore_unknown_fields=True)
    _submit(request)


@target(
    ["{a}\na=1,2,3", "$({a}) $$ {b c}\na=x\\,y,$(z)\nb c=0.1", '{a}\na,b\n1,"x,y"\n2,\n', "{a}\nsep=;\na;b\n0,5;2\n"],
    "libs/berth_core/jobspec/grids/*.py",
    "libs/berth_core/syntax/csv_tables.py",
)
def grids(data):
    """The first line is a word of the command. The rest is axes, or else a table."""
    word, _, rest = data.partition(b"\n")
    is_table = b"=" not in rest[:3]
    tables = [parse_rows(rest, "rows.csv")] if is_table else [parse_axis(line) for line in as_text(rest).split("\n")]
    template = msgspec.json.encode(pod({"command": [as_text(word)]}))
    values = _last_member(finish(read_grid(tables, template, lambda warning: None)))
    assert list(values.values()) == [value for keys, values in tables for value in values[-len(keys) :]]
    json.loads(fill(template, values))
