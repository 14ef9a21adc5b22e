"""Plans of moves, carried out by a real mesh on simulated nodes of one CPU each."""

import itertools

import pytest

from berth import BerthError, GroupSpec, JobSpec
from tests.support.mesh import Mesh, wait_until
from tests.support.otlp import Receiver
from tests.support.ports import free_address
from tests.support.simulated import journal, reach, simulated

NODES = [f"n{index:02}" for index in range(40)]


class Yard:
    """Hands each test nodes of its own, in a zone that its jobs cannot leave."""

    def __init__(self, mesh, receiver=None):
        self.mesh, self.receiver, self.client = mesh, receiver, mesh.client()
        self._zones = itertools.count()

    def fill(self, count, stop_seconds=0, **fields):
        """Return running jobs with their nodes, and the zone's empty nodes."""
        self.zone = next(self._zones)
        annotations = {"simulated.berth/stop-seconds": str(stop_seconds)}
        ids = self.client.submit_many([self.job(annotations=annotations, movable=True, **fields)] * count).ids
        if "group" in fields:
            ids = [job.id for job in self.client.list(group=ids[0])]
        placed = {job_id: reach(self.client, job_id, "running").node for job_id in ids}
        return placed, [node for node in NODES[4 * self.zone :][:4] if node not in placed.values()]

    def job(self, **fields):
        return JobSpec(["work"], requests={"cpu": 1}, node_selector=f"zone={self.zone}", **fields)

    def plan(self, moves, **limits):
        return self.client.plan_moves(moves=moves, **limits).id

    def until(self, plan_id, condition):
        return wait_until(lambda: condition(plan := self.client.get_plan(plan_id)) and plan)

    def under_way(self, plan_id):
        return self.until(plan_id, lambda plan: "moving" in states(plan))

    def ended(self, plan_id):
        return self.until(plan_id, lambda plan: plan.finish_time)

    def path(self, job_id):
        return journal(self.mesh, "lab", job_id)


def states(plan):
    return [move.state for move in plan.moves]


def moved_once(source, target):
    return [("start", source), ("end", source), ("start", target)]


def outward(placed, empty):
    return [(job_id, source, target) for (job_id, source), target in zip(placed.items(), empty, strict=False)]


JAEGER = "https://jaeger.example.org"


def lab(folder, **settings):
    nodes = [(name, {"cpu": 1}, {"zone": str(index // 4)}) for index, name in enumerate(NODES)]
    return {"clusters": [simulated(folder, "lab", nodes)], **settings}


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rebalancer")
    with Receiver() as receiver, Mesh(folder, lab(folder, jaegerUrl=JAEGER), receiver.env) as mesh:
        yield Yard(mesh, receiver)


def test_two_full_nodes_swap_and_a_waiting_job_gets_neither(yard):
    placed, _ = yard.fill(4)
    (first, here), (second, there), *_ = placed.items()
    waiting = yard.client.submit(yard.job())
    plan_id = yard.plan([(first, here, there), (second, there, here)])
    yard.mesh.cli("moves", "apply", plan_id)
    plan = yard.ended(plan_id)
    assert (plan.state, states(plan)) == ("succeeded", ["done", "done"])
    assert (yard.path(first), yard.path(second)) == (moved_once(here, there), moved_once(there, here))
    assert [run.end_reason for run in yard.client.get(first).runs] == ["moved", None]
    assert yard.client.get(waiting).state == "queued"


@pytest.mark.parametrize("stream", [False, True])
def test_a_chain_survives_a_kill_in_one_trace(yard, stream):
    placed, empty = yard.fill(3, stop_seconds=0.4)
    moves = outward(placed, [*empty, *placed.values()])
    plan_id = yard.plan(moves, max_per_batch=1)
    yard.client.apply_plan(plan_id, stream=stream)
    yard.under_way(plan_id)
    waiting = yard.client.submit(yard.job())
    yard.mesh.kill("rebalancer")
    plan = yard.ended(plan_id)
    assert (plan.state, states(plan)) == ("succeeded", ["done"] * 3)
    for job_id, source, target in moves:
        assert yard.path(job_id) == moved_once(source, target)
    assert reach(yard.client, waiting, "running").node == moves[-1][1]

    def traced():
        return {span.attributes.get("berth.subject") for span in yard.receiver.trace(plan.trace_id)}

    wait_until(lambda: traced() >= {job_id for job_id, _, _ in moves[1:]})  # The kill may have taken the first's.
    assert f"{JAEGER}/trace/{plan.trace_id}" in yard.mesh.cli("moves", "show", plan_id).stdout


def test_a_plan_halts_before_any_stop_when_its_target_has_filled(yard):
    placed, empty = yard.fill(3)
    ((job_id, source, target),) = moves = outward(placed, empty)
    plan_id = yard.plan(moves)
    reach(yard.client, yard.client.submit(yard.job()), "running")
    yard.client.apply_plan(plan_id)
    plan = yard.ended(plan_id)
    assert (plan.state, states(plan)) == ("halted", ["failed"])
    assert f"to {target}" in plan.message
    assert yard.path(job_id) == [("start", source)]


def test_pause_and_cancel_let_the_move_under_way_finish_and_start_no_other(yard):
    placed, empty = yard.fill(3, stop_seconds=1)
    moves = outward(placed, [*empty, *placed.values()])
    plan_id = yard.plan(moves, max_per_batch=1)
    yard.client.apply_plan(plan_id)
    yard.under_way(plan_id)
    yard.client.pause_plan(plan_id)
    plan = yard.until(plan_id, lambda plan: "moving" not in states(plan))
    assert (plan.state, states(plan)) == ("paused", ["done", "waiting", "waiting"])
    yard.client.resume_plan(plan_id)
    yard.under_way(plan_id)
    yard.client.cancel_plan(plan_id)
    plan = yard.ended(plan_id)
    assert (plan.state, plan.done_count) == ("cancelled", 2)
    assert yard.path(moves[2][0]) == [("start", moves[2][1])]
    assert reach(yard.client, yard.client.submit(yard.job()), "running").node == moves[1][1]


def test_two_plans_share_a_sweeps_budget(yard):
    placed, empty = yard.fill(1, stop_seconds=0.5, group=GroupSpec(2))
    moves = outward(placed, empty)
    plan_ids = [yard.plan([move], max_per_workload=1) for move in moves]
    before = len(journal(yard.mesh, "lab"))
    for plan_id in plan_ids:
        yard.client.apply_plan(plan_id, stream=True)
    assert [yard.ended(plan_id).state for plan_id in plan_ids] == ["succeeded"] * 2
    nodes = {node for _, *ends in moves for node in ends}
    events = [event for event, node in journal(yard.mesh, "lab")[before:] if node in nodes]
    assert events == ["end", "start", "end", "start"]


def test_a_stream_waits_for_its_pool_takes_new_moves_and_skips_a_job_that_has_ended(yard):
    placed, empty = yard.fill(2)
    first, second = outward(placed, empty)
    plan_id = yard.plan([first])
    yard.client.set_pool_state("default", "paused")
    try:
        yard.client.apply_plan(plan_id, stream=True)
        yard.until(plan_id, lambda plan: plan.moves[0].message == 'the pool "default" is paused')
        yard.client.pause_plan(plan_id)
    finally:
        yard.client.set_pool_state("default", "active")
    yard.client.join_plan(plan_id, [second])
    yard.client.cancel(first[0])
    yard.client.resume_plan(plan_id)
    plan = yard.ended(plan_id)
    assert (plan.state, states(plan)) == ("succeeded", ["skipped", "done"])
    assert reach(yard.client, first[0], "cancelled").runs[-1].node == first[1]
    assert yard.path(second[0]) == moved_once(*second[1:])


def test_a_drained_node_takes_no_new_job(yard):
    placed, _ = yard.fill(3)
    job_id, node = next(iter(placed.items()))
    plan_id = yard.client.plan_moves(drain=[node]).id
    yard.client.apply_plan(plan_id)
    assert yard.ended(plan_id).state == "succeeded"
    assert yard.client.get(job_id).node != node
    assert next(each for each in yard.client.nodes().nodes if each.name == node).cordoned


def test_a_rebalancer_that_comes_later_halts_at_a_deadline_and_frees_the_target(tmp_path):
    with Mesh(tmp_path, lab(tmp_path, moveDeadlineSeconds=0.3, services={"rebalancer": []})) as mesh:
        yard = Yard(mesh)
        placed, empty = yard.fill(3, stop_seconds=25)
        plan_id = yard.plan(outward(placed, empty))
        with pytest.raises(BerthError, match="no Rebalancer is running"):
            yard.client.apply_plan(plan_id)
        options = ["--config", mesh.state_dir / "mesh.yaml", "--listen", free_address()]
        assert "serves" in mesh.spawn("serve", "rebalancer", *options).stderr.readline()
        yard.client.apply_plan(plan_id)
        plan = yard.ended(plan_id)
        assert plan.state == "halted"
        assert "not done after 0.3 s: waiting for its run" in plan.message
        assert reach(yard.client, yard.client.submit(yard.job()), "running").node == empty[0]
