"""The checker of the benchmark of dependencies finds each kind of wrong result."""

import pytest

from tests.benchmarks.dependencies import check
from tests.benchmarks.figures import WrongResultError

AWAITED = {"1": [], "2": ["1"]}
FIRST = {"event": "start", "job": 1, "time": 1.0}
END = {"event": "end", "job": 1, "time": 2.0, "reason": "completed"}
SECOND = {"event": "start", "job": 2, "time": 3.0}


@pytest.mark.parametrize(
    "lines",
    [
        [FIRST, END],
        [FIRST, END, SECOND, SECOND],
        [FIRST, SECOND],
        [FIRST, END | {"reason": "failed"}, SECOND],
        [FIRST, END, SECOND | {"time": 1.5}],
    ],
)
def test_a_start_that_is_missing_repeated_or_early_is_found(lines):
    check([FIRST, END, SECOND], AWAITED)
    with pytest.raises(WrongResultError):
        check(lines, AWAITED)
