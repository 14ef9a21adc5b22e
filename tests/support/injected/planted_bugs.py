"""Bugs that are laid on Berth's services from outside, for the chaos checker to find."""

import os


def _take_a_timeout_for_a_conflict():
    """Commit takes a start that timed out for one that never happened, and so the job is placed again."""
    import grpc

    from berth_api.v1 import cluster_agent_pb2 as pb
    from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceStub

    connect = ClusterAgentServiceStub.__init__

    def sabotaged(self, channel):
        connect(self, channel)
        commit = self.Commit

        async def hasty(request, **options):
            try:
                return await commit(request, **options)
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise
                gone = pb.RunReport(phase=pb.RUN_PHASE_GONE, job_ids=request.job_ids, uids=request.uids)
                return pb.CommitResponse(reports=[gone])

        self.Commit = hasty

    ClusterAgentServiceStub.__init__ = sabotaged


def _acknowledge_before_the_write():
    """Submit answers with the ids that the jobs are about to get, and stores them afterwards."""
    import asyncio

    from berth_ledger.db.database import Ledger

    write, pending = Ledger.write, []

    async def hasty(self, work, *args, **kwargs):
        if getattr(work, "func", work).__name__ != "_submit_for_user":
            return await write(self, work, *args, **kwargs)
        last = await self.read(lambda transaction: transaction.value("SELECT value FROM counters WHERE name = 'job'"))
        pending.append(asyncio.create_task(write(self, work, *args, **kwargs)))
        return range(last + 1, last + 1 + len(args[0].names))

    Ledger.write = hasty


_SABOTAGE = {
    ("commit", "timeout-is-conflict"): _take_a_timeout_for_a_conflict,
    ("submit", "early-acknowledgement"): _acknowledge_before_the_write,
}


def plant(service):
    if bug := _SABOTAGE.get((service, os.environ["TEST_SABOTAGE"])):
        bug()
