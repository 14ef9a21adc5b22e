import pytest

from berth_api.v1.workloads_pb2 import DisruptionBudget
from berth_core.errors import RefusedError
from berth_core.model import EndReason, JobState, Phase
from berth_ledger import clusters, leases
from berth_ledger.db.database import LeaseLostError
from berth_ledger.jobs import evictions, retention, runs
from berth_ledger.moves import execution, plan_control, plans
from berth_ledger.moves.execution import Lease, Progress
from berth_ledger.moves.plans import Draft, MoveState, PlannedMove, PlanState
from berth_ledger.sharing import holds, pools
from berth_ledger.sharing.holds import HoldKind
from berth_ledger.sharing.pools import PoolState
from berth_rebalancer.next_moves import choose, read_situation
from berth_runtime.config.schema import Pool

LEASE = Lease("east", 1)


@pytest.fixture
def desk(books):
    return Desk(books)


class Desk:
    """Plays the Rebalancer's and Commit's parts on a real ledger."""

    def __init__(self, books):
        self.books, self.read, self.write = books, books.read, books.write
        self.write(pools.store, [Pool(name="main")], "main")
        self.write(leases.acquire, ["moves/east"], "seat", "holder")
        self.write(plan_control.note_rebalancer, "seat")

    def run_on(self, job_id, node):
        uid = f"{job_id}@{node}"
        self.write(runs.record, runs.Reserved("main", 1, "east", 10, [job_id], [node], [uid]))
        self.books.report(job_id, uid, Phase.RUNNING)
        return uid

    def move(self, source, target, workload="sweep"):
        (job_id,) = self.books.submit()
        return PlannedMove(str(job_id), workload, source, target, self.run_on(job_id, source), job_id)

    def applied(self, *moves, streaming=False, **draft):
        plan_id = self.write(plans.store, Draft("east", "a test", "admin", **draft), moves)
        self.write(lambda transaction: plan_control.apply(transaction, plan_id, "admin", streaming=streaming))
        return plan_id

    def start(self, plan_id, *numbers):
        return self.write(execution.start, LEASE, plan_id, list(numbers))

    def stopped(self, move):
        self.books.report(move.job_id, move.uid, Phase.ENDED, EndReason.CANCELLED)

    def settle(self, plan_id):
        progress = self.read(execution.job_progress, self.read(plans.load, plan_id), self.read(plans.moves_of, plan_id))
        self.write(execution.record, LEASE, plan_id, progress)
        return self.states(plan_id)

    def states(self, plan_id):
        return self.read(plans.load, plan_id).state, [move.state for move in self.read(plans.moves_of, plan_id)]

    def holds(self):
        return {hold.job_id: hold.node for hold in self.read(holds.of_pool, "main")}

    def stops(self):
        return {run.job_id for run in self.read(runs.open_runs, "east") if run.stop_reason}


def test_a_stored_plan_reads_back_and_changes_nothing(desk):
    draft = Draft("east", "drain a", "admin", 4, {"sweep": 1}, ["a"], 7, {7: "a"}, b"\0details")
    move = desk.move("a", "b")
    plan_id = desk.write(plans.store, draft, [move])
    assert desk.read(plans.load, plan_id).draft == draft
    assert [each.planned for each in desk.read(plans.moves_of, plan_id)] == [move]
    assert desk.start(plan_id, 1) == "the plan is not running"
    assert not any([desk.holds(), desk.stops(), desk.read(clusters.cordons, "east"), desk.read(plans.active)])


def test_a_ring_is_held_and_stopped_in_one_write_once_and_costs_no_retry(desk):
    there, back = desk.move("a", "b"), desk.move("b", "a")
    plan_id = desk.applied(there, back)
    assert desk.start(plan_id, 1, 2) is None
    assert (desk.holds(), desk.stops()) == ({1: "b", 2: "a"}, {1, 2})
    for move in (there, back):
        desk.stopped(move)
        desk.run_on(move.job_id, move.target)
    assert desk.start(plan_id, 1, 2) == "the plan has changed"
    assert desk.settle(plan_id) == (PlanState.SUCCEEDED, [MoveState.DONE] * 2)
    job = desk.books.job(1)
    assert (job.row.state, [run.end_reason for run in job.runs]) == (JobState.RUNNING, [EndReason.MOVED, None])
    assert (desk.holds(), desk.stops()) == ({}, set())


def test_the_owner_of_a_queue_neither_replaces_nor_withdraws_the_hold_of_a_move(desk):
    move = desk.move("a", "b")
    desk.start(desk.applied(move), 1)
    desk.stopped(move)
    late = evictions.Grant(move.job_id, holds.HoldKind.PREEMPTION, "east", {move.job_id: "c"})
    assert not desk.write(evictions.grant, "main", 1, late)
    desk.write(evictions.withdraw, "main", 1, [move.job_id])
    assert desk.holds() == {move.job_id: "b"}


def test_only_the_current_lease_starts_a_move(desk):
    plan_id = desk.applied(desk.move("a", "b"))
    desk.write(leases.acquire, ["moves/east"], "seat", "successor")
    with pytest.raises(LeaseLostError):
        desk.start(plan_id, 1)
    assert not desk.stops()


def test_a_budget_holds_across_plans_and_no_job_is_in_two_moves(desk):
    first, second = desk.move("a", "b"), desk.move("a", "c")
    strict, lax, rival = desk.applied(first, budgets={"sweep": 1}), desk.applied(second), desk.applied(first)
    assert desk.start(strict, 1) is None
    assert desk.start(lax, 1) == "the budget of sweep allows 1 at a time"
    assert desk.start(rival, 1) == f"plan {strict} is moving 1"
    desk.stopped(first)
    assert desk.settle(rival) == (PlanState.SUCCEEDED, [MoveState.SKIPPED])
    assert desk.holds() == {1: "b"}
    desk.run_on(1, "b")
    desk.settle(strict)
    assert desk.start(lax, 1) is None


def test_a_batch_goes_in_parts_or_waits_as_the_clusters_budget_allows(desk):
    moves = [desk.move("a", "b"), desk.move("b", "c")]
    now = desk.read(read_situation, desk.applied(*moves))

    def choice(allowed):
        chosen, waits = choose(now, [DisruptionBudget(name="shop/web", allowed=allowed, uids=[m.uid for m in moves])])
        return [move.number for move in chosen], waits

    assert (choice(2), choice(1)) == (([1, 2], {}), ([2], {}))
    assert choice(0) == ([], {2: ("the number of disruptions that shop/web allows is 0, and this needs 1", True)})


def test_a_paused_plan_a_paused_pool_and_a_cordon_start_nothing(desk):
    plan_id = desk.applied(desk.move("a", "b"), drain=["a"])
    assert desk.read(clusters.cordons, "east") == {"a"}
    desk.write(plan_control.pause, plan_id)
    assert desk.start(plan_id, 1) == "the plan is not running"
    desk.write(plan_control.resume, plan_id)
    desk.write(pools.set_state, "main", PoolState.PAUSED)
    assert desk.start(plan_id, 1) == 'the pool "main" is paused'
    desk.write(pools.set_state, "main", PoolState.ACTIVE)
    desk.write(clusters.set_cordon, "east", "b", True)
    assert desk.start(plan_id, 1) == "b is cordoned"
    assert (desk.holds(), desk.stops()) == ({}, set())


def test_jobs_that_end_by_themselves_are_skipped_and_leave_no_hold(desk):
    moves = [desk.move("a", "b"), desk.move("a", "c")]
    plan_id = desk.applied(*moves)
    desk.start(plan_id, 1)
    for move in moves:
        desk.books.report(move.job_id, move.uid, Phase.ENDED, EndReason.COMPLETED)
    assert desk.settle(plan_id) == (PlanState.SUCCEEDED, [MoveState.SKIPPED] * 2)
    assert desk.books.job(1).row.state == JobState.SUCCEEDED
    assert not desk.holds()


def test_freed_room_is_held_for_the_next_move_and_a_cancel_sees_the_move_under_way_through(desk):
    first, second = desk.move("b", "c"), desk.move("a", "b")
    plan_id = desk.applied(first, second)
    desk.start(plan_id, 1)
    assert (desk.holds(), desk.stops()) == ({1: "c", 2: "b"}, {1})
    desk.write(plan_control.cancel, plan_id, "admin")
    assert desk.states(plan_id) == (PlanState.STOPPING, [MoveState.MOVING, MoveState.CANCELLED])
    assert desk.holds() == {1: "c"}
    desk.stopped(first)
    desk.run_on(1, "c")
    assert desk.settle(plan_id) == (PlanState.CANCELLED, [MoveState.DONE, MoveState.CANCELLED])


@pytest.mark.parametrize(("outcome", "kept"), [(MoveState.DONE, True), (MoveState.FAILED, False)])
def test_room_for_a_waiting_job_outlasts_only_a_success(desk, outcome, kept):
    move, (waiting,) = desk.move("a", "b"), desk.books.submit()
    plan_id = desk.applied(move, room_for=waiting, room={waiting: "a"})
    assert [hold.kind for hold in desk.read(holds.of_pool, "main")] == [HoldKind.MADE_ROOM]
    desk.start(plan_id, 1)
    desk.write(execution.record, LEASE, plan_id, {1: Progress(outcome, "no room")})
    assert desk.holds() == ({waiting: "a"} if kept else {})
    assert desk.read(plans.load, plan_id).reason == ("" if kept else "cannot move 1 to b: no room")


def test_moves_join_only_a_stream_and_only_once(desk):
    first, second = desk.move("a", "b"), desk.move("a", "c")
    with pytest.raises(RefusedError, match="only a stream"):
        desk.write(plan_control.add_moves, desk.applied(first), [second])
    plan_id = desk.applied(first, streaming=True)
    for _ in range(2):
        desk.write(plan_control.add_moves, plan_id, [second])
    assert [move.planned.uid for move in desk.read(plans.moves_of, plan_id)] == [first.uid, second.uid]
    with pytest.raises(RefusedError, match="already moves 2 to c"):
        desk.write(plan_control.add_moves, plan_id, [second._replace(target="d")])


def test_applying_needs_a_rebalancer(desk):
    desk.write(lambda transaction: plan_control.note_rebalancer(transaction, "seat", present=False))
    with pytest.raises(RefusedError, match="no Rebalancer is running"):
        desk.applied(desk.move("a", "b"), drain=["a"])
    assert not desk.read(clusters.cordons, "east")


def test_retention_spares_only_the_plans_that_run(desk):
    move = desk.move("a", "b")
    running, ended = desk.applied(move), desk.applied(move)
    desk.write(plans.store, Draft("east", "never applied", "admin"), [move])
    desk.write(plan_control.cancel, ended, "admin")
    assert desk.read(retention.old_plans, 60) == []
    desk.write(retention.remove_plans, -60)
    assert [plan.id for plan in desk.read(plans.newest, 10)] == [running]
    assert desk.read(plans.moves_of, ended) == []
    with pytest.raises(RefusedError, match="no longer kept"):
        desk.read(plans.load, ended)
