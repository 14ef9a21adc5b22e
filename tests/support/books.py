"""A real ledger that a test can call directly."""

from berth_core.model import RunStatus, Template
from berth_ledger import clusters, leases
from berth_ledger.idempotency import Request
from berth_ledger.jobs import runs, writes
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.templates import TemplateCache
from tests.support.core import make_shape


class Books:
    """A ledger with one pool and one cluster, called without `await`."""

    def __init__(self, runner, make):
        async def open_ledger():
            return make()

        self.run = runner.run
        self.ledger = self.run(open_ledger())
        self.write(leases.acquire, ["pool/main", "cluster/east"], "seat", "holder")
        self.write(clusters.accept_agent, "east", 1, 10, "store", [])

    def write(self, work, *arguments):
        return self.run(self.ledger.write(work, *arguments))

    def read(self, work, *arguments):
        return self.run(self.ledger.read(work, *arguments))

    def submit(self, count=1, retries=0, request_id="", digest=b"", owner="team", group=None):
        template = Template(b"{}", make_shape(cpu=1), retries=retries)
        request, plans = Request(owner, request_id, digest), {0: group} if group else {}
        return list(self.write(writes.submit, writes.Submission(request, ["job"] * count, [template] * count, plans)))

    def record(self, job_id, uid, fence=1, incarnation=10):
        return self.write(runs.record, runs.Reserved("main", fence, "east", incarnation, [job_id], ["n"], [uid]))

    def report(self, job_id, uid, *status):
        return self.write(runs.apply_reports, "east", [(RunStatus(*status), [job_id], [uid])])

    def job(self, job_id):
        return self.read(queries.load_jobs, TemplateCache(), [job_id])[0]
