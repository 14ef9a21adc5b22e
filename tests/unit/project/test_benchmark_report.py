import pytest

from tests.benchmarks.figures import Figure
from tests.benchmarks.report import row


@pytest.mark.parametrize(
    ("values", "target", "verdict"),
    [
        pytest.param([0.5, 1.0, 3.0], {"at_least": 1}, "met", id="a median on the floor"),
        pytest.param([0.5, 0.999, 3.0], {"at_least": 1}, "missed", id="neither rounding nor the best run counts"),
        pytest.param([199.0], {"under": 200}, "met", id="under the ceiling"),
        pytest.param([200.0], {"under": 200}, "missed", id="on the ceiling"),
    ],
)
def test_a_target_is_judged_by_the_median(values, target, verdict):
    assert verdict in row([Figure("x", value, "", **target) for value in values])[-1]


def test_a_row_shows_the_median_and_the_range():
    runs = [Figure("rate", value, "per s") for value in (9000, 1000, 2000)]
    assert row(runs) == ("rate", "2,000", "per s", "1,000 to 9,000", "", "")


def test_one_run_that_never_got_there_is_not_hidden_by_the_median():
    runs = [Figure("time", value, "s") for value in (float("nan"), 1.0, 2.0)]
    assert "not reached" in row(runs)[-1]
