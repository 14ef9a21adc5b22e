import numpy as np
import pytest

from berth_core.framework.fit import count_slots, fit_table


@pytest.mark.parametrize(
    ("asked", "free", "slots"),
    [
        pytest.param([1, 0], [32, 0], 32, id="an exact fit counts"),
        pytest.param([2, 3], [9, 8], 2, id="the scarcest resource decides"),
        pytest.param([4, 1], [3, 9], 0, id="one short holds none"),
        pytest.param([1, 1], [-2, 9], 0, id="an overbooked node holds none"),
        pytest.param([1, 0], [5, -1], 5, id="shortage of an unwanted resource is ignored"),
        pytest.param([1, 1], [500, 500], 100, id="the count is capped"),
        pytest.param([0, 0], [0, 0], 100, id="a job that asks for nothing gets the cap"),
    ],
)
def test_slots_of_one_job_on_one_node(asked, free, slots):
    assert count_slots(np.array([asked]).T, np.array([free]).T, 100).tolist() == [[slots]]


def test_so_many_copies_fit_and_one_more_does_not():
    random = np.random.default_rng(1)
    requests, free = random.integers(0, 4, (3, 40)), random.integers(-2, 20, (3, 50))
    slots = count_slots(requests, free, 8)
    for copies in range(1, 9):
        assert np.array_equal(slots >= copies, fit_table(copies * requests, free))
