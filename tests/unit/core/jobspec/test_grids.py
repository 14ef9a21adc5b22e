import itertools
import json
import random
import re

import pytest

from berth import GroupSpec, InvalidRequestError, JobSpec, _requests
from berth_api.v1 import job_pb2
from berth_connectors.local.pods import expand
from berth_core.errors import InputError
from berth_core.jobspec.grids.placeholders import fill
from berth_core.jobspec.grids.values import Table, pack, pieces_for, values_at
from berth_core.jobspec.grids.written import parse_axis, parse_rows
from berth_core.syntax.steps import finish
from tests.unit.core.jobspec.test_batch_jobs import accept, job

ODD = ["{a}", "{b}", "{other}", "{", "}", "$", "$$", "$(", "$(X)", "(X)", ")", " ", '"', "'", "\\", "\n", "é", ","]


def typed(command=("echo", "{a}"), env=None, **group):
    spec = JobSpec(command, env=env or {}, group=GroupSpec(**group))
    return accept(typed=_requests.submit_jobs([spec], None, _requests.Uploads()).jobs)


def members(accepted):
    (policy,) = accepted.groups.values()
    return list(values_at(policy.grid.axes, dict(enumerate(policy.grid.pieces)), range(policy.size)).values())


def as_run(accepted, values):
    """The arguments and variables, as a node with X set would expand them."""
    (container,) = json.loads(fill(accepted.templates[0].pod, values))["spec"]["containers"]
    words = container["command"][1:] + [variable["value"] for variable in container.get("env", ())]
    return [expand(word, {"X": "expanded"}) for word in words]


def gridded(annotations, *words, **spec):
    pod = {"containers": [{"name": "main", "command": ["echo", *words], "resources": {"requests": {"cpu": 1}}}]}
    return job({"annotations": annotations}, pod=pod, **spec)


@pytest.mark.parametrize("seed", range(20))
def test_an_index_gives_the_values_of_its_place_in_the_product_from_only_its_own_pieces(seed):
    rng = random.Random(seed)
    lengths = rng.sample([1, 2, 3, rng.choice([63, 64, 65, 129]), 70], rng.randint(1, 3))
    axes = [[f"k{axis}_{column}" for column in range(rng.randint(1, 3))] for axis in range(len(lengths))]
    rows = [
        [{key: f"{key}={n}" for key in keys} for n in range(size)] for keys, size in zip(axes, lengths, strict=True)
    ]
    tables = [Table(list(axis[0]), [value for row in axis for value in row.values()]) for axis in rows]
    grid, _ = finish(pack(tables, (), pytest.fail))
    product = list(itertools.product(*rows))

    for index in {0, len(product) - 1, *rng.choices(range(len(product)), k=20)}:
        pieces = {number: grid.pieces[number] for number in pieces_for(grid.axes, [index])}
        assert len(pieces) == len(axes)
        found = values_at(grid.axes, pieces, [index])[index]
        assert list(found.items()) == [item for row in product[index] for item in row.items()]


@pytest.mark.parametrize("seed", range(20))
def test_any_value_arrives_exactly_and_all_other_text_as_typed(seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices([*ODD, "{a}", "{b}"], k=rng.randint(1, 6))) for _ in range(10)]
    rows = [{key: "".join(rng.choices(ODD, k=rng.randint(0, 4))) for key in "ab"} for _ in range(10)]
    accepted = typed(["echo", *words[:-1]], {"V": words[-1]}, each=rows)

    assert members(accepted) == rows
    for row in rows:
        expected = ["".join(row.get(part[1:-1], part) if at % 2 else part for at, part in enumerate(parts))
                    for parts in (re.split(r"(\{[ab]\})", word) for word in words)]  # fmt: skip
        assert as_run(accepted, row) == expected


@pytest.mark.parametrize("value", ["(X)", "$(X)", "X", "X)", "$$"])
def test_a_job_files_references_expand_but_never_join_a_value(value):
    words = "$(X){a}", "${a}", "$(cat {a})", "$({a}", "$$(X) {a}", "$({a})"
    accepted = accept(gridded({"berth/grid": f"a={value}"}, *words))
    expected = ["expanded{a}", "${a}", "$(cat {a})", "$({a}", "$(X) {a}", "$({a})"]
    assert as_run(accepted, {"a": value}) == [word.replace("{a}", value) for word in expected]


def test_a_job_or_a_pod_sweeps_over_rows_and_lines_that_its_template_does_not_keep():
    annotations = {"berth/each": "b;c\nx;0.10\ny;2\n", "berth/grid": "a=1, 2\n\n"}
    document = gridded(annotations, "{a}{b}{c}", parallelism=3)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"annotations": annotations}}
    for written, parallelism in ((document, 3), (pod | {"spec": document["spec"]["template"]["spec"]}, 4)):
        accepted = accept(written)
        assert [as_run(accepted, each)[0] for each in members(accepted)] == ["1x0.10", "2x0.10", "1y2", "2y2"]
        assert (accepted.groups[0].parallelism, accepted.groups[0].indexed) == (parallelism, True)
        assert b"berth/" not in accepted.templates[0].pod
        assert not accepted.warnings


@pytest.mark.parametrize(
    ("annotations", "spec", "words"),
    [
        ({"berth/grid": "a=1,2"}, {"completions": 3}, "spec.completions: the grid makes 2 members"),
        ({"berth/grid": "a=1"}, {"completionMode": "NonIndexed"}, "have indexes"),
        ({"berth/grid": "a=1", "berth/gang": "g"}, {}, "cannot be a gang"),
        ({"berth/grid": "a=1\na=2"}, {}, '"a" is given twice'),
        ({"berth/grid": " "}, {}, "it is empty"),
        ({"berth/grid": {"a": [1]}}, {}, "expected text"),
        ({"berth/grids": "a=1"}, {}, 'did you mean "berth/grid"'),
        ({"berth/each": "params.csv"}, {}, "it has no rows"),
        ({"berth/grid": "\n".join(f"k{n}=1,2" for n in range(64))}, {}, "the limit is 1,000,000"),
    ],
)
def test_a_job_file_with_a_bad_grid_is_refused(annotations, spec, words):
    with pytest.raises(InputError, match=words):
        accept(gridded(annotations, "{a}", **spec))


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"grid": {"a": [1]}, "completions": 1}, InputError, "group.completions"),
        ({"grid": {"a": [1]}, "gang": True}, InputError, "cannot be a gang"),
        ({"grid": {"a": ["x" * 4097]}}, InputError, "at most 4,096 bytes"),
        ({"grid": {"a": ["\0"]}}, InputError, "no NUL"),
        ({"grid": {"a": ["x" * 4096]}, "command": ["{a}" * 16]}, InputError, "the limit in a grid is 65,536"),
        ({"grid": {"A": [1]}}, InputError, "another case of letters"),
        ({"grid": {"a": []}}, InvalidRequestError, "has no values"),
        ({"grid": {"a": itertools.count()}}, InvalidRequestError, "more than 100,000 values"),
        ({"grid": {"a": "rbf"}}, TypeError, "a list of values"),
        ({"grid": {"{a}": [1]}}, InvalidRequestError, "cannot be a key"),
        ({"each": [{"a": 1}, {"b": 1}]}, InvalidRequestError, r"each\[1\]: its keys"),
        ({"each": []}, InvalidRequestError, "it is empty"),
        ({"each": "/no/such.csv"}, InvalidRequestError, "cannot read"),
    ],
)
def test_a_bad_typed_grid_is_refused(fields, kind, words):
    with pytest.raises(kind, match=words):
        typed(**fields)


def test_a_typed_job_cannot_have_a_grid_as_an_annotation():
    template = job_pb2.JobTemplate(command=["true"], annotations={"berth/grid": "a=1"})
    with pytest.raises(InputError, match="it is for job files"):
        accept(typed=[job_pb2.JobSpec(template=template)])


def test_what_may_be_a_slip_gets_a_warning():
    warnings = "\n".join(typed(["echo", "${a}"], grid={"a": ["", "0,5", ""], "b": [1]}).warnings)
    for words in ("b is never used", "${a} becomes a $", "values 1 and 3 of a", "1 of a is empty", "not made a point"):
        assert words in warnings


def test_a_placeholder_where_none_is_replaced_gets_a_warning():
    (warning,) = accept(gridded({"berth/grid": "a=1", "berth/caller-dir": "/{a}"}, "{a}")).warnings
    assert "{a} stays as typed" in warning


def test_a_million_members_are_stored_as_their_axes():
    (policy,) = typed(grid={key: range(100) for key in "abc"}).groups.values()
    assert policy.size == 1_000_000
    assert sum(map(len, policy.grid.pieces)) < 3000


def test_a_list_of_values_stays_text_and_takes_an_escaped_comma():
    assert parse_axis(r"a=0.10, x=y,64\,64,c:\d") == Table(["a"], ["0.10", "x=y", "64,64", r"c:\d"])


@pytest.mark.parametrize(
    ("text", "words"), [("a", "write KEY="), ("a=", "no values"), ("a=1,", "2 of .a. is empty"), ("a=1,1", "twice")]
)
def test_a_bad_list_of_values_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        parse_axis(text)


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffC,the size\r\n0.10,"6,4"\r\n\r\n2,x'.encode(),
        "C\tthe size\r\n0.10\t6,4\r\n2\tx\r\n".encode("utf-16"),
        b"C;the size;;\n0.10;6,4;;\n;;;\n2;x;;\n",
        b'sep=;\n"C";"the size"\n"0.10";"6,4"\n"2";"x"\n',
        b'# one; two; three\n,C,the size\n0,0.10,"6,4"\n,C,the size\n1,2,x\n',
    ],
)
def test_a_file_as_spreadsheets_save_it_reads_like_a_clean_one(content):
    assert parse_rows(content, "f") == Table(["C", "the size"], ["0.10", "6,4", "2", "x"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is empty"),
        (b"0.1,2\n3,4\n", "line 1, which names the columns"),
        (b"a,b\n1,2,3\n", 'line 2: "3" has no column heading'),
        (b"My runs\na,b\n1,2\n", "if it is a title, remove it"),
        (b"a,b\n1\n", 'line 2: it ends before the column "b"'),
        (b'a\n"1\n2\n', "line 2.*every quote is closed"),
        (b"a\n\xe9\n", "save the file as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(content, words):
    with pytest.raises(InputError, match=words):
        parse_rows(content, "f")
