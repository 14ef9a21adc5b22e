import pytest

from berth_core.queue.in_flight_window import BATCH_JOBS, Window


@pytest.mark.parametrize(("nodes", "shapes"), [(1, BATCH_JOBS), (2000, BATCH_JOBS), (4096, 512), (200_000, 256)])
def test_a_larger_fleet_gets_fewer_shapes_in_a_batch(nodes, shapes):
    window = Window()
    window.note_fleet(nodes)
    assert min(window.batch_shapes, BATCH_JOBS) == shapes
