"""An operator who keeps swapping endless jobs between the full nodes of one cluster, through plans of moves."""

import asyncio
import itertools
import random

from berth_api.v1 import job_pb2, moves_pb2, submit_pb2
from tests.faults.load import workload

CLUSTER = POOL = "moves"
USER = "mover"
NODES, JOBS_PER_NODE = 6, 2
_SIZE = {"cpu": 1000, "memory": workload.GIB, workload.SHARE: 500}  # Two fill a node's CPUs, and its one GPU.
_ENDED = (moves_pb2.PLAN_STATE_SUCCEEDED, moves_pb2.PLAN_STATE_HALTED, moves_pb2.PLAN_STATE_CANCELLED)


def _name(enum, value):
    return enum.Name(value).split("_STATE_")[1].lower()


class Mover:
    def __init__(self, traffic, seed):
        self.plans = {}  # As last read, by id.
        self.in_mid_plan = False
        self._traffic = traffic
        self._dice = random.Random(f"{seed}/moves")

    async def run(self, keep_going):
        orders = [workload.order(f"m-j{n}", size=_SIZE, stop_seconds=0.7) for n in range(NODES * JOBS_PER_NODE)]
        for entry, message in orders:
            entry["pool"] = message.template.pool = POOL
            message.template.movable = True
        ids = await self._traffic.submit("m", orders, user=USER)
        for number in itertools.count():
            moves = (move for plan in self.plans.values() for move in plan["moves"])
            if not keep_going() and any(move["state"] == "done" for move in moves):  # Faults may halt every plan.
                break
            request = submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(ids=ids))
            jobs = (await self._traffic.call("ListJobs", request)).jobs
            if all(job.state == job_pb2.JOB_STATE_RUNNING for job in jobs):
                await self._swap(f"plan-{number}", jobs, stream=bool(number % 2))
            await asyncio.sleep(0.1)
        await self._traffic.cancel(ids)
        await self._traffic.read_until_final(ids)

    async def _swap(self, request_id, jobs, stream):
        by_node = {job.runs[-1].node: job.id for job in self._dice.sample(list(jobs), len(jobs))}
        nodes = self._dice.sample(sorted(by_node), len(by_node))
        request = moves_pb2.CreatePlanRequest(cluster=CLUSTER, max_per_batch=2, request_id=request_id)
        for index, node in enumerate(nodes):
            request.moves.add(subject=by_node[node], source=node, target=nodes[index ^ 1])
        try:
            plan = (await self._traffic.call("CreatePlan", request)).plan
        except workload.NoAnswerError:
            return  # The fleet has changed since the jobs were listed.
        await self._traffic.call("ApplyPlan", moves_pb2.ApplyPlanRequest(id=plan.id, stream=stream))
        while plan.state not in _ENDED:
            await asyncio.sleep(0.1)
            plan = (await self._traffic.call("GetPlan", moves_pb2.GetPlanRequest(id=plan.id))).plan
            states = {move.state for move in plan.moves}
            self.in_mid_plan = {moves_pb2.MOVE_STATE_MOVING, moves_pb2.MOVE_STATE_WAITING} <= states
            self.plans[plan.id] = {
                "state": _name(moves_pb2.PlanState, plan.state),
                "message": plan.message,
                "moves": [
                    {"job": move.subject, "state": _name(moves_pb2.MoveState, move.state)} for move in plan.moves
                ],
            }
