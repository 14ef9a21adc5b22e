"""Whatever a parser is given, it returns a result or raises InputError. BERTH_FUZZ_EXAMPLES makes a run longer."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.replay.job_list import read_jobs
from berth.replay.timed.job_table import read_job_table
from berth.replay.timed.swf import read_swf
from berth_api.v1.job_pb2 import GroupSpec, JobTemplate
from berth_core.errors import InputError
from berth_core.jobspec.manifest import read_manifest
from berth_core.jobspec.pod import Fleet
from berth_core.model import Ability
from berth_core.syntax.csv_tables import read_table
from berth_core.syntax.node_files import read_nodes
from berth_core.syntax.quantities import MAX_AMOUNT, parse_quantity
from berth_core.syntax.selectors import matches, parse_selector
from berth_core.syntax.yaml_json import load_documents
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config
from berth_submit.intake.typed_jobs import read_typed, read_typed_group

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=int(os.environ.get("BERTH_FUZZ_EXAMPLES", "100"))
)
EXAMPLES = Path(__file__).parents[4] / "examples"
FLEET = Fleet(["default"], "default", frozenset(Ability))
REFUSED = object()

NUMBERS = ["0", "1", "-1", "1.5", "1,5", "1 000", "1e999", "1e-999", "9" * 30, "9" * 5000, "nan", ".inf", "²", "٣"]
MARKS = [*" \t\r\n\0\"',;|:=!#&*-.~/[]{}()\ufeff\x85é", "---\n", "<<: ", "&a ", "*a", "!!", "\\ud800", "~nobody-at-all"]
WORDS = ["a", "in", "notin", "null", "true", "m", "Gi", "cpu", "name", "sep=", "total", "NoSchedule", "berth/pool"]
PIECE = st.sampled_from([*NUMBERS, *MARKS, *WORDS])
TEXT = PIECE | st.lists(PIECE, max_size=8).map("".join) | st.text(max_size=12)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)

NODE = {"name": "a", "count": 2, "capacity": {"cpu": 4, "memory": "1Gi"}, "labels": {"x": "y"}, "cordoned": False}
TAINTS = [{"key": "k", "value": "v", "effect": "NoSchedule"}]
KUBERNETES_NODE = {
    "apiVersion": "v1",
    "kind": "Node",
    "metadata": {"name": "b", "labels": {"x": "y"}},
    "spec": {"taints": TAINTS, "unschedulable": True},
    "status": {"allocatable": {"cpu": "4", "memory": "1Gi"}},
}
NODE_TABLE = b'name,cpu,memory,gpu,pods,labels,taints\na,4,8Gi,1,10,"x=y,z=w",k=v:NoSchedule\n'
CONFIG = Config().model_dump(mode="json", by_alias=True) | {
    "clusters": [
        {"name": "a", "connector": "local", "capacity": {"cpu": 1}, "labels": {"x": "y"}},
        {"name": "b", "connector": "simulated", "nodes": "nodes.csv"},
        {"name": "c", "connector": "kubernetes", "users": {"u": {"namespace": "n"}}},
    ],
    "remoteClusters": {"d": {"address": "127.0.0.1:1"}},
    "pools": [{"name": "default"}],
}


def example(name):
    return (EXAMPLES / name).read_bytes()


@st.composite
def damaged(draw, *samples):
    """A good file with a few stretches replaced, since random bytes seldom get past the first check."""
    content = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(content)))
        patch = draw(TEXT.map(str.encode) | st.binary(max_size=3))
        content = content[:start] + patch + content[start + draw(st.integers(0, 8)) :]
    return content


@st.composite
def altered(draw, *documents):
    """A good document with one value or key replaced, as JSON."""
    root = [json.loads(json.dumps(draw(st.sampled_from(documents))))]

    def places(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                yield from places(holder[key])

    everywhere = list(places(root))
    holder, key = everywhere[draw(st.integers(0, len(everywhere) - 1))]
    if isinstance(holder, dict) and draw(st.integers(0, 4)) == 4:
        holder[draw(TEXT)] = holder.pop(key)
    else:
        holder[key] = draw(VALUE)
    return json.dumps(root[0]).encode()


def outcome(parse, *arguments):
    try:
        return parse(*arguments)
    except InputError as error:
        message = str(error)
    assert message.encode(), "a refusal needs words that can be sent"
    return REFUSED


JOB_FILES = [example("jobs/hello.yaml"), example("jobs/sweep.yaml")]
JOB_DOCUMENTS = [load_documents(content, "f")[0] for content in JOB_FILES]


@seeded
@given(st.binary() | damaged(*JOB_FILES, json.dumps(JOB_DOCUMENTS).encode()))
def test_documents_are_read_or_refused(content):
    documents = outcome(load_documents, content, "f")
    assert documents is REFUSED or isinstance(documents, list)


@seeded
@given(damaged(*JOB_FILES) | altered(*JOB_DOCUMENTS, {"apiVersion": "v1", "kind": "List", "items": JOB_DOCUMENTS}))
def test_manifests_are_read_or_refused(content):
    assert outcome(lambda: list(read_manifest(content, "f", FLEET)))


WHOLE = st.integers(0, 2**32 - 1)
TYPED_FIELDS = {
    "command": st.lists(TEXT, max_size=2),
    **dict.fromkeys(["image", "working_dir", "node_selector", "cluster_selector", "pool"], TEXT),
    **dict.fromkeys(["env", "requests", "labels", "annotations"], st.dictionaries(TEXT, TEXT, max_size=2)),
    **dict.fromkeys(["priority", "retries", "time_limit_seconds"], WHOLE),
}


@seeded
@given(st.lists(st.one_of(st.tuples(st.just(name), value) for name, value in TYPED_FIELDS.items()), max_size=2))
def test_typed_jobs_are_read_or_refused(fields):
    job = outcome(read_typed, JobTemplate(**{"command": ["true"]} | dict(fields)), FLEET)
    assert job is REFUSED or job.template


@seeded
@given(st.builds(GroupSpec, completions=st.integers(0, 9) | WHOLE, parallelism=WHOLE, backoff_limit=WHOLE))
def test_typed_groups_are_read_or_refused(group):
    plan = outcome(read_typed_group, group)
    assert plan is REFUSED or 1 <= plan.parallelism <= plan.size


@seeded
@given(TEXT | damaged(b"a=1,b in (x,y),!c,d>3").map(lambda content: content.decode(errors="replace")), TEXT)
def test_selectors_are_read_or_refused(text, label):
    selector = outcome(parse_selector, text)
    assert selector is REFUSED or matches(selector, dict.fromkeys("abd", label)) in (True, False)


@seeded
@given(st.sampled_from(["cpu", "memory", "nvidia.com/gpu"]), TEXT | VALUE)
def test_quantities_are_read_or_refused(resource, value):
    amount = outcome(parse_quantity, resource, value)
    assert amount is REFUSED or 0 <= amount <= MAX_AMOUNT


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "berth.yaml"


@seeded
@given(content=damaged(example("berth.yaml")) | altered(CONFIG))
def test_configurations_are_read_or_refused(config_file, content):
    config_file.write_bytes(content)
    config = outcome(load_config, config_file)
    assert config is REFUSED or config.default_pool_name in config.pool_names


@seeded
@given(st.binary() | damaged(b'name,cpu\na,1\n"b c",2\n', b"title\n\nname;cpu\na;1,5\n"))
def test_tables_are_read_or_refused(content):
    rows = outcome(lambda: read_table(content, "f", ("name", "cpu"), required=("name",)))
    assert rows is REFUSED or all(outcome(row.integer, "cpu", 0) is not None for row in rows)


@seeded
@given(
    damaged(example("nodes.csv"), NODE_TABLE)
    | altered([NODE | {"taints": TAINTS}], {"kind": "List", "items": [KUBERNETES_NODE]})
)
def test_node_files_are_read_or_refused(content):
    nodes = outcome(read_nodes, content, "nodes")
    assert nodes is REFUSED or all(0 <= amount <= MAX_AMOUNT for node in nodes for amount in node.capacity.values())


@seeded
@given(damaged(example("jobs.csv"), b"name,cpu_milli,memory_mib,gpu_milli\na,1,1,500\n"))
def test_replay_job_lists_are_read_or_refused(content):
    workload = outcome(read_jobs, content, "jobs.csv")
    assert workload is REFUSED or list(workload.requests())


@seeded
@given(damaged(example("history.csv"), b"; Note\n1 0 5 60 4 -1 -1 4 90 -1 1 7 7 -1 -1 -1 -1 -1\n"))
def test_histories_are_read_or_refused(content):
    for read in (read_job_table, lambda *file: read_swf(*file, gangs=False)):
        history = outcome(read, content, "history")
        assert history is REFUSED or all(job.arrival >= 0 < job.run_time for job in history.jobs)
