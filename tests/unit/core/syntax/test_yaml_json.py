import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth_core.errors import InputError
from berth_core.syntax.quantities import parse_quantity
from berth_core.syntax.yaml_json import load_documents


def load(text, filename="f.yaml"):
    return load_documents(text.encode(), filename)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    content = "a: |\n  é\n  b\n---\n---\nc: 1\n".replace("\n", newline).encode(encoding)
    assert load_documents(content, "f") == [{"a": "é\nb\n"}, {"c": 1}]


def test_json_may_have_tabs_surrogate_pairs_and_several_documents():
    assert load('{\n\t"a": "\\ud83d\\ude00"}\n{"b": 1e3}') == [{"a": "\U0001f600"}, {"b": 1000}]


def test_the_items_of_a_long_json_list_share_their_keys():
    [nodes] = load(json.dumps([{"name": f"node-{number}"} for number in range(1000)]))
    assert len({id(key) for node in nodes for key in node}) == 1


def test_yaml_may_start_with_a_bracket():
    assert load("{a: [b]}") == [{"a": ["b"]}]


def test_scalars_are_read_as_kubectl_reads_them():
    text = "on: [2024-01-02, 1:30, 0644, 0x10, 089, yes, 'yes', ~, 0.5, !!str 1]"
    assert load(text) == [{"on": ["2024-01-02", "1:30", 420, 16, "089", True, "yes", None, 0.5, "1"]}]


@pytest.mark.parametrize("text", ["[1.00000000000000000001]", "- 1.00000000000000000001"])
def test_numbers_stay_exact(text):
    assert parse_quantity("cpu", load(text)[0][0]) == 1001


def test_a_mapping_may_override_what_it_merges():
    assert load("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}")[0]["b"] == {"x": 1, "y": 3}


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 20))
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200))
REFUSED = {
    "duplicate": ("a: 1\na: 2", 'line 2: the key "a" appears twice'),
    "json duplicate": ('{"a": 1, "a": 2}', 'the key "a" appears twice'),
    "nul": ("a: \0", "NUL"),
    "escaped nul": ('a: "\\0"', "NUL"),
    "json nul": ('{"a": "\\u0000"}', "NUL"),
    "json surrogate": ('["\\ud800"]', "surrogate"),
    "surrogate": ('a: "\\ud800"', "line 1"),
    "deep": ("a: " + "[" * 500, "nested more than"),
    "very deep": ("a: " + "[" * 100_000, "nested more than|nesting depth"),
    "fence": ("```yaml\na: 1\n```", "Markdown fence"),
    "no-break space": ("a:\xa01\nb: 2", "no-break spaces"),
    "comment": ('// job\n{\n"a": 1}', "// comment"),
    "json deep": ("[" * 100_000, "nested more than"),
    "bomb": (ALIAS_BOMB, "aliases expand"),
    "tower": (ALIAS_TOWER, "nested more than"),
    "cycle": ("a: &a [*a]", "names no anchor"),
    "tag": ("a: !!python/name:int", "not supported"),
    "tab": ("a:\n\tb: 1", "line 2.*not tabs"),
    "control": ("a: 1\nb: \x07", r"line 2: remove the control character U\+0007"),
    "template": ("a: {{ name }}", "template left unfilled"),
    "long number": ("[" + "1" * 5000 + "]", "too long"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_files_are_refused_by_name(text, message):
    with pytest.raises(InputError, match=f"f.yaml.*({message})"):
        load(text)


def test_broken_json_is_reported_as_json():
    with pytest.raises(InputError, match=r"f\.json, line 2, column 1: this is not valid JSON"):
        load('{"a": 1\n"b": 2}', "f.json")


def test_another_encoding_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"line 2: .*save the file as UTF-8"):
        load_documents("a: 1\nb: é".encode("cp1252"), "f")


PIECES = [
    *"{}[],\"'\n\t#|>?~\\%",
    ": ",
    "- ",
    "  ",
    "&a ",
    "*a",
    "<<",
    "---",
    "!!int ",
    "! ",
    "a",
    "1",
    "0.5",
    "_",
    "0x",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.binary() | st.lists(st.sampled_from(PIECES)).map(lambda pieces: "".join(pieces).encode()))
def test_any_bytes_give_plain_data_or_an_input_error(content):
    with contextlib.suppress(InputError):
        documents = load_documents(content, "f")
        assert json.loads(json.dumps(documents)) == documents


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "é", 'a"]', "long " * 900, 0.5]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(VALUES), st.sampled_from([None, 1]), st.integers(min_value=1))
def test_long_json_is_read_as_the_standard_decoder_reads_it(value, indent, cut):
    text = json.dumps(value, indent=indent)
    assert load(text, "f.json") == [value]
    if broken := text[: cut % len(text)]:
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        with pytest.raises(InputError, match=f"line {expected.value.lineno}, column {expected.value.colno}: "):
            load(broken, "f.json")
