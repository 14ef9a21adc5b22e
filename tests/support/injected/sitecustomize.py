"""Lays traps in the services of a test's mesh, so that the product needs no hooks. See tests/support/traps.py.

TEST_SABOTAGE also plants a bug, which the chaos checker has to find.
"""

import os
import sys


def _name_of(work, *_):
    return getattr(work, "func", work).__name__.replace("_submit_for_user", "submit")


def _lay_traps(folder, service):
    import asyncio
    import functools
    import signal

    async def reach(point):
        trap = os.path.join(folder, point)
        try:
            with open(trap) as stream:
                action = stream.read()
            if action == "kill":
                os.unlink(trap)  # Of several copies that come here at once, only one succeeds.
        except FileNotFoundError:
            return
        with open(f"{trap}.reached", "a") as marks:
            marks.write("x")
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        while os.path.exists(trap):
            await asyncio.sleep(0.01)

    def surround(owner, method, name):
        original = getattr(owner, method)

        @functools.wraps(original)
        async def trapped(self, *args, **kwargs):
            await reach(f"before-{name(*args)}")
            result = await original(self, *args, **kwargs)
            await reach(f"after-{name(*args)}")
            return result

        setattr(owner, method, trapped)

    if service in ("submit", "commit"):
        from berth_ledger.db.database import Ledger

        surround(Ledger, "write", _name_of)
    if service == "agent":
        from berth_connectors.simulated.connector import SimulatedConnector

        for method in ("create", "start", "abort"):
            surround(SimulatedConnector, method, lambda *_, method=method: method)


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
        if _name_of(work) != "submit":
            return await write(self, work, *args, **kwargs)
        last = await self.read(lambda transaction: transaction.value("SELECT value FROM counters WHERE name = 'job'"))
        pending.append(asyncio.create_task(write(self, work, *args, **kwargs)))
        return range(last + 1, last + 1 + len(args[0].names))

    Ledger.write = hasty


_SABOTAGE = {
    ("commit", "timeout-is-conflict"): _take_a_timeout_for_a_conflict,
    ("submit", "early-acknowledgement"): _acknowledge_before_the_write,
}

if "TEST_TRAPS" in os.environ and "serve" in sys.orig_argv:
    _service = sys.orig_argv[sys.orig_argv.index("serve") + 1]
    _lay_traps(os.environ["TEST_TRAPS"], _service)
    if _plant := _SABOTAGE.get((_service, os.environ.get("TEST_SABOTAGE"))):
        _plant()
