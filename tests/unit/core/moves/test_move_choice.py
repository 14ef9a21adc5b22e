import random
from collections import Counter

import pytest

from berth_core.errors import InputError
from berth_core.model import Hold, HostPort, PodTerm, Requirement, Rules
from berth_core.moves.planning.cluster_snapshot import ClusterSnapshot, Occupant
from berth_core.moves.planning.proposals import consolidate, drain, make_room
from berth_core.moves.planning.validation import check_moves
from berth_core.placement.dry_run import PendingJobs
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape

APP = (Requirement("app", "In", ("web",)),)
APART = Rules("main", labels=(("app", "web"),), pod_anti_affinity=(PodTerm("host", APP),))
PORT = Rules("main", host_ports=(HostPort(80),))
BLUE = Rules("main", node_selector=(Requirement("colour", "In", ("blue",)),))


def gpus(count, rules=None):
    return make_shape(rules, gpu=count)


def lay_out(nodes, pods, *, fixed=(), holds=(), **options):
    """`pods` maps a UID to its node and shape. Its workload is the UID's first letter."""
    cache = make_cache(nodes)
    cache.add(list(pods), [node for node, _ in pods.values()], [shape for _, shape in pods.values()])
    cache.set_holds(holds)
    occupants = [
        Occupant(uid, row, shape, shape, uid[0], "it is pinned" if uid in fixed else "")
        for uid, (row, shape) in cache.locate_all().items()
    ]
    return ClusterSnapshot(cache.view(0), occupants, lambda _: REAL_FILTERS, **options)


def gpu_cluster(loads, size=8, **options):
    """A pod's UID is its node and its GPUs, as in "A4"."""
    nodes = [make_node(name, {"host": name}, gpu=size) for name in loads]
    return lay_out(nodes, {f"{name}{n}": (name, gpus(n)) for name, load in loads.items() for n in load}, **options)


def moves(layout, proposal):
    return [(each.uid, layout.names[target]) for each, target in proposal.steps]


def seek(layout, shape, count=1, budgets=None):
    return make_room(layout, PendingJobs([shape], [0] * count), budgets or {})


def test_two_moves_gather_scattered_gpus():
    layout = gpu_cluster({"A": [4, 2, 1], "B": [4, 2], "C": [4, 2, 1]})
    proposal = seek(layout, gpus(4))
    assert moves(layout, proposal) == [("A2", "B"), ("A1", "C")]
    assert (proposal.seeker_nodes, proposal.gain) == (["A"], "makes room on A")


def test_draining_two_nodes_sends_nothing_to_either():
    nodes = [make_node(name, cpu=4000) for name in "ABCD"]
    layout = lay_out(nodes, {f"web{i}": (node, make_shape(cpu=1000)) for i, node in enumerate("AABB")})
    proposal = drain(layout, ["A", "B"], {"w": 1})
    assert sorted(uid for uid, _ in moves(layout, proposal)) == ["web0", "web1", "web2", "web3"]
    assert {target for _, target in moves(layout, proposal)} <= {"C", "D"}
    assert (proposal.emptied, proposal.gain) == (["A", "B"], "empties A, B")


def test_a_drain_clears_a_target_first_where_nothing_else_would_do():
    layout = gpu_cluster({"A": [4], "B": [4, 2], "C": [6]})
    assert moves(layout, drain(layout, ["A"], {})) == [("B2", "C"), ("A4", "B")]


def test_a_drain_says_what_stays_and_why():
    layout = gpu_cluster({"A": [5, 2, 1], "B": [6]}, fixed={"A1"})
    proposal = drain(layout, ["A"], {})
    assert moves(layout, proposal) == [("A2", "B")]
    reasons = {each.uid: reason for each, reason in proposal.unmoved}
    assert reasons.keys() == {"A1", "A5"}
    assert reasons["A1"] == "it is pinned"
    assert "gpu" in reasons["A5"]
    assert proposal.gain == "empties no node; 2 jobs or pods cannot leave A"


def test_an_unknown_node_is_refused():
    with pytest.raises(InputError, match='no node called "node-x"; did you mean "node-a"'):
        drain(gpu_cluster({"node-a": []}), ["node-x"], {})


def test_two_full_nodes_swap():
    nodes = [make_node("A", {"colour": "blue"}, cpu=4, gpu=1), make_node("B", cpu=4, gpu=1)]
    pods = {"x": ("A", make_shape(cpu=4, gpu=1)), "y": ("B", make_shape(cpu=4))}
    layout = lay_out(nodes, pods)
    assert moves(layout, seek(layout, gpus(1, BLUE))) == [("x", "B"), ("y", "A")]
    one_workload = lay_out(nodes, {"x1": pods["x"], "x2": pods["y"]})
    assert not seek(one_workload, gpus(1, BLUE), budgets={"x": 1}).steps


def test_a_short_chain_beats_many_direct_moves():
    nodes = [make_node("A", {"colour": "blue"}, gpu=8), make_node("B", gpu=4), make_node("C", gpu=2)]
    nodes += [make_node(name, gpu=1) for name in "DEFG"]
    layout = lay_out(nodes, {"big": ("A", gpus(4)), "two": ("B", gpus(2))} | {n: ("A", gpus(1)) for n in "wxyz"})
    assert moves(layout, seek(layout, gpus(4, BLUE))) == [("two", "C"), ("big", "B")]


def test_a_pod_that_only_clashes_is_moved():
    nodes = [make_node("A", gpu=8), make_node("B", gpu=2)]
    layout = lay_out(nodes, {"other": ("A", gpus(1)), "server": ("A", gpus(1, PORT))})
    assert moves(layout, seek(layout, gpus(4, PORT))) == [("server", "B")]


def test_room_is_made_for_a_whole_gang_or_not_at_all():
    loads = {"A": [1], "B": [2], "C": [3]}
    proposal = seek(gpu_cluster(loads), gpus(8), count=2)
    assert len(proposal.steps) == 2
    assert len(set(proposal.seeker_nodes)) == 2
    assert not seek(gpu_cluster(loads), gpus(8), count=3).steps


def test_held_and_barred_nodes_are_no_targets():
    loads = {"A": [4], "B": [], "C": [], "D": [], "E": []}
    layout = gpu_cluster(loads, holds=[Hold(9, 9, "B", gpus(6))], barred=["C"], barred_for={gpus(4): ["D"]})
    assert moves(layout, drain(layout, ["A"], {})) == [("A4", "E")]


def test_consolidating_empties_the_least_used_nodes():
    layout = gpu_cluster({"A": [1], "B": [2], "C": [5], "D": [3], "E": []}, fixed={"D3"})
    proposal = consolidate(layout, {})
    assert proposal.emptied == ["A", "B"]
    assert len(proposal.steps) == 2
    assert [each.uid for each, _ in proposal.unmoved] == ["D3"]


@pytest.mark.parametrize(
    ("choose", "reason"),
    [
        (lambda layout: consolidate(layout, {}), "no node was found"),
        (lambda layout: seek(layout, gpus(2)), "already has room"),
        (lambda layout: seek(layout, gpus(8)), "no other place"),
        (lambda layout: seek(layout, gpus(9)), "large enough"),
        (lambda layout: drain(layout, ["A"], {}), "cannot leave A"),
    ],
)
def test_nothing_is_proposed_for_no_gain(choose, reason):
    proposal = choose(gpu_cluster({"A": [5], "B": [6]}))
    assert not proposal.steps
    assert reason in proposal.gain


def test_moves_that_start_together_are_checked_together():
    def check(*wanted):
        layout = gpu_cluster({"A": [8], "B": [7], "C": []})
        by_uid = {each.uid: each for each in layout.occupants}
        return check_moves(layout, [(by_uid[uid], target) for uid, target in wanted])

    assert check(("A8", "B"), ("B7", "A")) == ["", ""]
    assert "the node B" in check(("A8", "B"))[0]
    assert [bool(problem) for problem in check(("A8", "C"), ("B7", "C"))] == [False, True]
    assert check(("A8", "Z")) == ["the node Z is gone"]


def accepts(node, shape, others):
    """An independent fit check. `others` are the shapes on the node, and those that it is held for."""
    used = sum((Counter(dict(each.requests)) for each in others), Counter())
    return (
        all(used[name] + amount <= node.capacity.get(name, 0) for name, amount in shape.requests)
        and (shape.rules != BLUE or node.labels["colour"] == "blue")
        and not (shape.rules in (APART, PORT) and any(each.rules == shape.rules for each in others))
    )


def test_random_plans_replay_in_order():
    seen = Counter()
    for seed in range(600):
        seen += replay_random_plan(random.Random(seed))
    assert min(seen[kind] for kind in ("drain", "room", "consolidate", "swap", "chain")) >= 3, seen


def replay_random_plan(rng):
    def random_shape(most):
        rules = rng.choice([None, None, None, APART, PORT, BLUE])
        return make_shape(rules, cpu=rng.randint(1, most), gpu=rng.randint(0, most))

    names = [f"n{i}" for i in range(rng.randint(2, 6))]
    nodes = {n: make_node(n, {"host": n, "colour": rng.choice(["blue", "red"])}, cpu=8, gpu=8) for n in names}
    holds = [Hold(9, 9, rng.choice(names), random_shape(3)) for _ in range(rng.random() < 0.3)]
    held = [(hold.node, hold.shape) for hold in holds]
    pods = {}

    def can_take(name, shape):
        return accepts(nodes[name], shape, [each for node, each in [*pods.values(), *held] if node == name])

    for uid in range(rng.randint(2, 5) * len(names)):
        if can_take(name := rng.choice(names), shape := random_shape(4)):
            pods[str(uid)] = name, shape
    fixed = {uid for uid in pods if rng.random() < 0.1}
    barred = rng.sample(names, rng.random() < 0.2)
    layout = lay_out(list(nodes.values()), pods, fixed=fixed, holds=holds, barred=barred)
    purpose, wanted, drained = rng.choice(["drain", "room", "room", "consolidate"]), random_shape(7), []
    if purpose == "drain":
        proposal = drain(layout, drained := rng.sample(names, rng.randint(1, 2)), {})
    else:
        proposal = seek(layout, wanted) if purpose == "room" else consolidate(layout, {})
    assert proposal.gain
    steps = [(uid, pods[uid][0], target) for uid, target in moves(layout, proposal)]
    if not steps:
        return Counter()
    assert len({uid for uid, _, _ in steps}) == len(steps)
    assert purpose != "room" or not any(can_take(name, wanted) for name in names if name not in barred)

    seen, in_use = Counter([purpose]), {node for node, _ in pods.values()}
    seen["chain"] = bool({source for _, source, _ in steps} & {target for _, _, target in steps})
    while steps:
        _, source, target = steps[0]
        together = [steps.pop(0)]
        while steps and steps[0][1:] == (target, source):
            together.append(steps.pop(0))
        seen["swap"] += len(together) > 1
        shapes = {uid: pods.pop(uid)[1] for uid, _, _ in together}
        for uid, source, target in together:
            assert uid not in fixed
            assert target not in (source, *drained, *barred)
            assert can_take(target, shapes[uid])
            pods[uid] = target, shapes[uid]
    still_in_use = {node for node, _ in pods.values()}
    assert still_in_use.isdisjoint(proposal.emptied)
    assert purpose != "room" or can_take(proposal.seeker_nodes[0], wanted)
    assert purpose != "consolidate" or len(still_in_use - {node for node, _ in held}) < len(in_use)
    return seen
