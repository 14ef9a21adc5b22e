import pytest

from berth.matcher import Matcher
from tests.benchmarks.figures import WrongResultError
from tests.benchmarks.offers import check, make_inputs

NEEDS, MACHINES = [(2000, 1, 0), (2000, 1, 1), (9000, 1, 0)], [(8000, 8, 0), (4000, 8, 1)]


def round_of(fitness="bin-pack", needs=NEEDS, machines=MACHINES):
    return Matcher(fitness=fitness).schedule_once(*make_inputs(needs, machines))


def test_the_check_accepts_a_right_result():
    assert check(NEEDS, MACHINES, round_of()) == 2


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"fitness": "spread"}, "would be fuller"),
        ({"needs": NEEDS[:2]}, "each task once"),
        ({"machines": [(9000, 8, 0), MACHINES[1]]}, "overbooks"),
        ({"machines": [MACHINES[0], (4000, 8, 0)]}, "was not placed"),
    ],
)
def test_the_check_finds_a_wrong_one(change, fault):
    with pytest.raises(WrongResultError, match=fault):
        check(NEEDS, MACHINES, round_of(**change))
