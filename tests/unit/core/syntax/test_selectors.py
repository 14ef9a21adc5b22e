import pytest

from berth_core.errors import InputError
from berth_core.syntax.selectors import matches, parse_selector


@pytest.mark.parametrize(
    ("text", "absent", "five", "other"),
    [
        ("k=5", False, True, False),
        ("k==5", False, True, False),
        ("k in (4, 5)", False, True, False),
        ("k!=5", True, False, True),
        ("k notin (5)", True, False, True),
        ("k", False, True, True),
        ("!k", True, False, False),
        ("k>4", False, True, False),
        ("k>5", False, False, False),
        ("k<10", False, True, False),
        ("", True, True, True),
        (" k , k != 5 ", False, False, True),
    ],
)
def test_what_each_requirement_matches(text, absent, five, other):
    selector = parse_selector(text)
    assert [matches(selector, labels) for labels in ({}, {"k": "5"}, {"k": "x"})] == [absent, five, other]


@pytest.mark.parametrize("text", ["k=", "k in ()"])
def test_the_empty_value_can_be_selected(text):
    selector = parse_selector(text)
    assert [matches(selector, labels) for labels in ({"k": ""}, {}, {"k": "a"})] == [True, False, False]


@pytest.mark.parametrize(
    "text", ["k=a,", "k in a", "!k=a", "k>1.5", "k>-1", "k>", ",", "k in (a", "a b", "k=a/b", "-k"]
)
def test_invalid_selectors_are_refused(text):
    with pytest.raises(InputError, match="is not a label selector"):
        parse_selector(text)


def test_order_does_not_matter():
    assert parse_selector("a in (x,y),!b") == parse_selector("!b,a in (y,x)")
