"""Free room and stranded GPUs, as listings show them."""

import msgspec

from berth_core.cache.free_room import COMPANIONS, free_room
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, PODS, Node, Shape
from tests.support.core import make_cache


def node(name):
    return Node(name, {CPU: 32_000, MEMORY: 6400, GPU: 4, PODS: 100})


def room_with(nodes, **requests_by_node):
    cache = make_cache(nodes)
    for name, requests in requests_by_node.items():
        cache.add([name], [name], [Shape(tuple(sorted(requests.items())))])
    return free_room(cache.actual(0), cache.resident_shapes(), cache.kept())


def test_with_no_gpu_job_the_median_node_says_what_a_gpu_needs():
    room = room_with(list(map(node, "abcd")), a={CPU: 16_000}, b={CPU: 24_000}, c={MEMORY: 6000})
    assert room.stranded.tolist() == [0, 2, 4, 0]
    assert [COMPANIONS[each] for each in room.lacking[1:3]] == [CPU, MEMORY]


def test_gpu_jobs_that_need_little_cpu_leave_none_stranded():
    assert room_with(list(map(node, "ab")), a={CPU: 30_000}, b={CPU: 1000, GPU: 1}).stranded.tolist() == [0, 0]


def test_a_cordoned_node_strands_nothing():
    room = room_with([msgspec.structs.replace(node("a"), cordoned=True), node("b")], a={CPU: 32_000})
    assert (room.stranded.tolist(), room.is_open.tolist()) == ([0, 0], [False, True])


def test_what_is_left_of_a_shared_gpu_is_free_beside_the_untouched_ones():
    room = room_with(list(map(node, "ab")), a={CPU: 1000, GPU_SHARE: 250})
    free = dict(zip(room.resources, room.free.tolist(), strict=True))
    assert (free[GPU], free[GPU_SHARE]) == ([3, 4], [750, 0])
