"""The blocking client."""

import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import date, timedelta
from typing import IO, Any, Self, Unpack

from berth import _changes, _listing, _requests, _results, _sharing
from berth._endpoint import Locator
from berth._errors import UnavailableError
from berth._messages import as_list, build
from berth._retry import RETRY_SECONDS, Contact
from berth._transport import Transport
from berth._types import (
    AccountingReport,
    ApplyResult,
    AuditEntry,
    CancelResult,
    ChangeResult,
    Cluster,
    Download,
    Drain,
    ExecResult,
    Explanation,
    Id,
    Identity,
    Job,
    JobEvent,
    JobFilter,
    JobGraph,
    JobSpec,
    JobUpdate,
    LimitKind,
    LimitReport,
    LogChunk,
    MeasuredJob,
    MovePlan,
    NodeList,
    Pool,
    PoolExplanation,
    PoolState,
    Progress,
    StoreUsage,
    Submission,
    Text,
    UsageReport,
)
from berth._waiting import OnEnd, Waiting
from berth_api.v1 import submit_pb2


class Client:
    """A connection to a mesh, which threads may share.

    With no arguments it uses BERTH_ADDRESS and BERTH_TOKEN, or what `berth login` kept, or else the mesh that
    `berth up` runs in BERTH_STATE_DIR. `team` or BERTH_TEAM chooses among the teams of a person who has signed in.
    `address` may list several, with commas. TLS is used with `ca_file` or BERTH_CA_FILE, and off loopback.
    While the mesh is out of reach, calls are repeated for up to `retry_seconds`.
    An administrator acts for `as_user`, and `reason` tells the audit trail why.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        allow_unencrypted_off_loopback: bool = False,
        retry_seconds: float = RETRY_SECONDS,
        as_user: str | None = None,
        team: str | None = None,
        reason: str = "",
    ) -> None:
        locator = Locator(address, token, state_dir, ca_file, allow_unencrypted_off_loopback, team)
        self._transport = Transport(Contact(locator, retry_seconds, as_user, reason))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def submit(self, job: JobSpec, *, request_id: Id | None = None, progress: Progress | None = None) -> str:
        """Store one job and return its id. The server's warnings become Python warnings."""
        submission = self.submit_many([job], request_id=request_id, progress=progress)
        for warning in submission.warnings:
            warnings.warn(warning, stacklevel=2)
        return submission.ids[0]

    def submit_many(
        self, jobs: Iterable[JobSpec], *, request_id: Id | None = None, progress: Progress | None = None
    ) -> Submission:
        """Store all the jobs or none. A repeat with the same `request_id` returns the same ids.

        Each folder that they name is uploaded first, once. `progress` gets the bytes done, and the folder's total.
        """
        uploads = _requests.Uploads()
        return self._submit(_requests.submit_jobs(jobs, request_id, uploads), uploads, progress)

    def submit_files(
        self, *files: _requests.JobFile, request_id: Id | None = None, progress: Progress | None = None
    ) -> Submission:
        """Store all the jobs of these paths and manifests, or none."""
        uploads = _requests.Uploads()
        return self._submit(_requests.submit_files(files, request_id, uploads), uploads, progress)

    def get(self, job_id: Id) -> Job:
        request = build(submit_pb2.GetJobRequest, id=job_id)
        job = self._transport.call("GetJob", request).job
        runs = [*job.runs]
        while runs and runs[0].number > 1:  # The reply had no room for the oldest.
            request.before_run = runs[0].number
            runs[:0] = self._transport.call("GetJob", request).job.runs
        return _results.job(job, runs)

    def list(
        self,
        *,
        name: str | None = None,
        since: _listing.Moment | None = None,
        until: _listing.Moment | None = None,
        last: int | None = None,
        newest_first: bool = False,
        **where: Unpack[JobFilter],
    ) -> Iterator[Job]:
        """Yield the matching jobs, oldest first, fetching pages as they are needed.

        `name` is a shell's pattern. `since` and `until` bound the time of submission, each as a time or an age.
        `last` keeps only so many of the newest.
        """
        return self._list(_listing.listing(where, name, since, until, last, newest_first))

    def measure(self, **where: Unpack[JobFilter]) -> Iterator[MeasuredJob]:
        """Yield your running jobs with what they use now; for an administrator, all. A group's id gives its members."""
        for request in _requests.measure_jobs(where):
            for page in self._transport.pages("MeasureJobs", request):
                yield from _results.measured_jobs(page)

    def watch(self, *, cursor: str = "", **where: Unpack[JobFilter]) -> Generator[JobEvent, None, None]:
        """Yield each change of state from now, or from `cursor`, without end. It is under way when this returns.

        With `ids` and no cursor, the present state of each of those jobs comes first.
        """
        request = _requests.watch_jobs(where, cursor)
        responses = self._transport.stream("WatchJobs", request)
        return self._events(request, next(responses), responses, cursor)

    def logs(
        self,
        job_id: Id,
        *,
        follow: bool = False,
        cursor: str = "",
        skip_unreadable: bool = False,
        tail: int | None = None,
        run: int | None = None,
    ) -> Generator[LogChunk, None, None]:
        """Yield a job's output, run after run, or that of a group's members. With `follow`, go on until its end.

        A chunk with a `problem` stands for output that cannot be read. `skip_unreadable` yields one also for output
        that is out of reach for now, in place of waiting for it. `tail` begins that many lines before the end, of each
        member in a group, and `run` keeps to the run with that number.
        """
        request = build(
            submit_pb2.ReadLogsRequest,
            id=job_id,
            follow=follow,
            cursor=cursor,
            skip_unreadable=skip_unreadable,
            tail=tail,
            run=run,
        )
        with closing(self._transport.stream("ReadLogs", request)) as responses:
            yield from (_results.log_chunk(response) for response in responses if response.data)

    def exec(
        self,
        job_id: Id,
        command: Sequence[Text],
        *,
        input: bytes | None = None,
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
        timeout: float | None = None,
        reason: str = "",
    ) -> ExecResult:
        """Run a command inside a running job, once. Its output is captured, or written to these files as it comes.

        After `timeout` seconds, hang the command up and raise WaitTimeoutError.
        """
        from berth._exec import Execution

        run = Execution(job_id, command, input, stdout, stderr, timeout, reason)
        try:
            responses = self._transport.converse("Exec", run.first, run.rest(), deadline=run.deadline)
            with closing(responses):
                for response in responses:
                    run.take(response)
        except UnavailableError as error:
            raise run.explain(error) from None
        return run.result()

    def wait(self, job_id: Id, *, timeout: float | None = None) -> Job:
        """Return the job once it has ended, in whichever way. Raise WaitTimeoutError after `timeout` seconds."""
        return self.wait_many([job_id], timeout=timeout)[0]

    def wait_many(
        self, ids: Iterable[Id], *, timeout: float | None = None, on_end: OnEnd | None = None
    ) -> tuple[Job, ...]:
        """Return the jobs, in the order given, once all have ended. `on_end` gets each one's id and final state."""
        waiting = Waiting(timeout, on_end)
        jobs = self._get_many(as_list(ids, "ids"), waiting.first_look_deadline)
        waiting.begin(jobs)
        if waiting.is_over:
            return jobs
        try:
            while not waiting.is_over:
                stream = self._transport.stream("WatchJobs", waiting.next_watch(), deadline=waiting.deadline)
                with closing(stream) as responses:
                    for response in responses:
                        if waiting.take(response):
                            break
        except UnavailableError as error:
            raise waiting.explain(error) from None
        return self._get_many([job.id for job in jobs], None)

    def download(
        self,
        job_id: Id,
        *globs: str,
        to: str | os.PathLike[str] = ".",
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Download:
        """Fetch the files that a job kept, or those that match. A group's go into a folder for each index.

        Without `overwrite`, it writes nothing if a file with other content is in the way.
        """
        from berth._files.downloading import download

        return download(self._transport.call, job_id, globs, to, overwrite, progress)

    def store_usage(self) -> StoreUsage:
        """Return how much of your quota in the store is used, and the jobs that have the most files."""
        from berth._files import usage

        return usage.store_usage(self._transport.call("GetStoreUsage", usage.GET_USAGE))

    def delete_files(self, ids: Id | Iterable[Id] = (), *, unused: bool = False, reason: str = "") -> None:
        """Delete the results, checkpoints and uploads of jobs that have ended. `unused` adds what no job names."""
        from berth._files import usage

        self._transport.call("DeleteFiles", usage.delete_files(ids, unused, reason))

    def cancel(self, ids: Id | Iterable[Id], *, reason: str = "") -> tuple[str, ...]:
        """Ask for jobs to be cancelled, and return the ids of those that had not ended. Running ones take a while."""
        return self.cancel_matching(ids=as_list(ids, "ids"), reason=reason).ids

    def cancel_matching(self, *, reason: str = "", dry_run: bool = False, **where: Unpack[JobFilter]) -> CancelResult:
        """Cancel the jobs that match, or with `dry_run` only report them. No filter, or a blank one, is refused."""
        requests = _requests.cancel_jobs(where, reason, dry_run)
        return _results.cancel_result([self._transport.call("CancelJobs", request) for request in requests])

    def retry(
        self,
        job_id: Id,
        *,
        failed_only: bool = False,
        request_id: Id | None = None,
        reason: str = "",
        **changes: Unpack[JobUpdate],
    ) -> int:
        """Queue a failed or cancelled job again, or such members of a group, and return how many that is."""
        response = self._transport.call(
            "RetryJob", _changes.retry_job(job_id, failed_only, request_id, changes, reason)
        )
        _changes.warn(response.warnings)
        return int(response.count)

    def hold(self, ids: Id | Iterable[Id], *, reason: str = "") -> tuple[str, ...]:
        """Keep queued jobs or groups from starting, and return the ids of those that were not held before."""
        return self.change_matching(hold=True, reason=reason, ids=as_list(ids, "ids")).ids

    def release(self, ids: Id | Iterable[Id], *, reason: str = "") -> tuple[str, ...]:
        """Let held jobs or groups into the queue, and return the ids of those that were held."""
        return self.change_matching(hold=False, reason=reason, ids=as_list(ids, "ids")).ids

    def update(self, ids: Id | Iterable[Id], *, reason: str = "", **changes: Unpack[JobUpdate]) -> tuple[str, ...]:
        """Give queued jobs or groups new settings, and return the ids of those that had others."""
        result = self.change_matching(changes, reason=reason, ids=as_list(ids, "ids"))
        _changes.warn(result.warnings)
        return result.ids

    def change_matching(
        self,
        changes: JobUpdate | None = None,
        *,
        hold: bool | None = None,
        reason: str = "",
        dry_run: bool = False,
        **where: Unpack[JobFilter],
    ) -> ChangeResult:
        """Update, hold or release the queued jobs that match. No filter, or a blank one, is refused."""
        requests = _changes.change_jobs(where, changes or {}, hold, dry_run, reason)
        return _changes.result([self._transport.call("ChangeJobs", request) for request in requests])

    def explain(self, job_id: Id) -> Explanation:
        """Say why a job is in its state, what would let it start, and when it is likely to."""
        request = build(submit_pb2.ExplainJobRequest, id=job_id, estimate=True)
        return _results.explanation(self._transport.call("ExplainJob", request))

    def explain_pool(self, pool: str = "") -> PoolExplanation:
        """Count a pool's waiting jobs by cause, largest first."""
        request = build(submit_pb2.ExplainPoolRequest, pool=pool)
        return _results.pool_explanation(self._transport.call("ExplainPool", request))

    def graph(self, job_id: Id) -> JobGraph:
        """Return the jobs and groups that are connected to this one by dependencies, or the 500 nearest."""
        return _results.graph(self._transport.call("GetJobGraph", build(submit_pb2.GetJobGraphRequest, id=job_id)))

    def clusters(self) -> tuple[Cluster, ...]:
        request = submit_pb2.ListClustersRequest(page_size=_requests.PAGE_SIZE)
        return _results.clusters([*self._transport.pages("ListClusters", request)])

    def nodes(self, *, cluster: str = "", brief: bool = False) -> NodeList:
        """`brief` leaves out each node's labels and devices, which is faster."""
        request = build(submit_pb2.ListNodesRequest, cluster=cluster, brief=brief, page_size=_requests.PAGE_SIZE)
        return _results.nodes([*self._transport.pages("ListNodes", request)])

    def whoami(self) -> Identity:
        """Ask whom the mesh takes the caller for."""
        from berth._sign_in import identity

        return identity.read(self._transport.call("WhoAmI", identity.WhoAmIRequest()), self._transport.contact)

    def pools(self) -> tuple[Pool, ...]:
        response = self._transport.call("ListPools", _sharing.list_pools())
        return tuple(map(_sharing.pool, response.pools))

    def set_pool_state(self, pool: str, state: PoolState | str, *, reason: str = "") -> Pool:
        """Make a pool active, paused or stopped. Only for administrators."""
        response = self._transport.call("SetPoolState", _sharing.set_pool_state(pool, state, reason))
        return _sharing.pool(response.pool)

    def limit(self, kind: LimitKind, user: str = "", *, pool: str = "", whole_pool: bool = False) -> LimitReport:
        """Return a "share" or a "quota": yours, a user's, or that of all users together."""
        response = self._transport.call("GetLimit", _sharing.get_limit(kind, _sharing.subject(user, pool, whole_pool)))
        return _sharing.limit_report(response.report)

    def set_limit(
        self,
        kind: LimitKind,
        user: str = "",
        *,
        amounts: _sharing.Amounts,
        reason: str = "",
        pool: str = "",
        whole_pool: bool = False,
    ) -> LimitReport:
        """Set some resources, as Kubernetes quantities, and keep the others. Only for administrators."""
        request = _sharing.set_limit(kind, _sharing.subject(user, pool, whole_pool), amounts, reason)
        response = self._transport.call("SetLimit", request)
        return _sharing.limit_report(response.report)

    def delete_limit(
        self,
        kind: LimitKind,
        user: str = "",
        *,
        reason: str = "",
        resources: Iterable[str] | None = None,
        pool: str = "",
        whole_pool: bool = False,
    ) -> LimitReport:
        """Remove some resources, or else all. Only for administrators."""
        request = _sharing.delete_limit(kind, _sharing.subject(user, pool, whole_pool), resources, reason)
        response = self._transport.call("DeleteLimit", request)
        return _sharing.limit_report(response.report)

    def apply_state(
        self, file: _requests.JobFile, *, dry_run: bool = False, prune: bool = False, reason: str = ""
    ) -> ApplyResult:
        """Make pools' states and limits match a path or a Manifest. Removing any needs `prune`. For administrators."""
        request = _sharing.apply_state(file, dry_run, prune, reason)
        return _sharing.apply_result(self._transport.call("ApplyState", request))

    def usage(self, user: str = "", *, pool: str = "", whole_pool: bool = False) -> UsageReport:
        """Return what the jobs that hold room request, beside the limits."""
        response = self._transport.call("GetUsage", _sharing.get_usage(_sharing.subject(user, pool, whole_pool)))
        return _sharing.usage_report(response.reports[0])

    def usage_by_user(self, *, pool: str = "") -> tuple[UsageReport, ...]:
        """Return the usage of every user who has unfinished jobs or limits. Only for administrators."""
        request = _sharing.get_usage(_sharing.subject("", pool, whole_pool=False), all_users=True)
        pages = self._transport.pages("GetUsage", request)
        return tuple(_sharing.usage_report(each) for page in pages for each in page.reports)

    def audit(
        self,
        since: _listing.Moment,
        until: _listing.Moment | None = None,
        *,
        user: str = "",
        action: str = "",
        target: str = "",
    ) -> Iterator[AuditEntry]:
        """Yield the administrative acts, oldest first, fetching pages as they are needed. Only for administrators."""
        from berth._records import audit

        for page in self._transport.pages("ListAuditEntries", audit.request(since, until, user, action, target)):
            yield from map(audit.entry, page.entries)

    def accounting(
        self,
        since: date | timedelta,
        until: date | timedelta | None = None,
        *,
        by: str | Iterable[str] = "user",
        user: str = "",
        pool: str = "",
    ) -> AccountingReport:
        """Sum requests times hours, over whole days in UTC, by "day", "user", "person", "pool", "cluster", "label:KEY".

        An administrator gets every user's, and anyone else their own.
        """
        from berth._records.accounting import accounting_report, get_accounting

        request = get_accounting(since, until, by, user, pool)
        return accounting_report(request.first_day, list(self._transport.pages("GetAccounting", request)))

    def plan_moves(
        self,
        *,
        drain: Iterable[str] = (),
        make_room: Id = "",
        consolidate: bool = False,
        moves: Iterable[tuple[Id, str, str]] = (),
        cluster: str = "",
        force: bool = False,
        max_per_batch: int | None = None,
        max_per_workload: int | None = None,
        request_id: Id | None = None,
        reason: str = "",
    ) -> MovePlan:
        """Store a plan to drain nodes, make room for a job, consolidate, or make (subject, source, target) moves.

        Nothing moves until it is applied. `force` also moves jobs that did not opt in. Plans are for administrators.
        """
        from berth import _move_plans

        request = _move_plans.create(
            drain, make_room, consolidate, moves, cluster, force, max_per_batch, max_per_workload, request_id, reason
        )
        with _move_plans.naming_the_doubt():
            return self._whole_plan(self._transport.call("CreatePlan", request))

    def drain(
        self,
        node: str,
        *,
        cluster: str = "",
        wait: bool = False,
        timeout: float | None = None,
        force: bool = False,
        reason: str = "",
    ) -> Drain:
        """Cordon a node and move what runs there. With `wait`, return once it is empty, or raise DrainError."""
        from berth._fleet.draining import Draining

        return Draining(node, cluster, wait, timeout, force, reason).run(self._transport.call)

    def get_plan(self, plan_id: Id) -> MovePlan:
        return self._on_plan("GetPlan", id=plan_id)

    def plans(self) -> tuple[MovePlan, ...]:
        """Return the plans, newest first, without their moves and fixed work."""
        from berth import _move_plans

        pages = self._transport.pages("ListPlans", _move_plans.request_for("ListPlans"))
        return tuple(_move_plans.plan(each) for page in pages for each in page.plans)

    def apply_plan(self, plan_id: Id, *, stream: bool = False, reason: str = "") -> MovePlan:
        """Start a plan, batch by batch or as a stream, and return at once."""
        return self._on_plan("ApplyPlan", id=plan_id, stream=stream, reason=reason)

    def watch_plan(self, plan_id: Id) -> Generator[MovePlan, None, None]:
        """Yield a plan as it is, and again whenever it changes. The last one has ended."""
        from berth import _move_plans

        request = _move_plans.request_for("WatchPlan", id=plan_id)
        while True:  # A server that drains ends its streams.
            with closing(self._transport.stream("WatchPlan", request)) as responses:
                for response in responses:
                    plan = self._whole_plan(response)
                    yield plan
                    if plan.finish_time:
                        return

    def pause_plan(self, plan_id: Id, *, reason: str = "") -> MovePlan:
        """Start no further move. Those under way go on."""
        return self._on_plan("PausePlan", id=plan_id, reason=reason)

    def resume_plan(self, plan_id: Id, *, reason: str = "") -> MovePlan:
        return self._on_plan("ResumePlan", id=plan_id, reason=reason)

    def cancel_plan(self, plan_id: Id, *, reason: str = "") -> MovePlan:
        """End a plan once the moves under way have ended. Moves that were made stay made."""
        return self._on_plan("CancelPlan", id=plan_id, reason=reason)

    def join_plan(
        self,
        plan_id: Id,
        moves: Iterable[tuple[Id, str, str]],
        *,
        force: bool = False,
        request_id: Id | None = None,
        reason: str = "",
    ) -> MovePlan:
        """Add (subject, source, target) moves to a plan that runs as a stream."""
        from berth import _move_plans

        request = _move_plans.join(plan_id, moves, force, request_id, reason)
        with _move_plans.naming_the_doubt():
            return self._whole_plan(self._transport.call("JoinPlan", request))

    def _submit(
        self, request: submit_pb2.SubmitJobsRequest, uploads: _requests.Uploads, progress: Progress | None
    ) -> Submission:
        if uploads:
            from berth._files.uploading import upload

            uploads.fill(lambda folder: upload(self._transport.call, folder, progress))
        return _results.submission(request, self._transport.call("SubmitJobs", request))

    def _on_plan(self, method: str, **fields: object) -> MovePlan:
        from berth import _move_plans

        return self._whole_plan(self._transport.call(method, _move_plans.request_for(method, **fields)))

    def _whole_plan(self, response: Any) -> MovePlan:
        """Fetch the moves that the response had no room for."""
        from berth import _move_plans

        plan = response.plan
        while len(plan.moves) < plan.move_count:
            request = _move_plans.request_for("GetPlan", id=plan.id, skip_moves=len(plan.moves))
            plan.moves.extend(self._transport.call("GetPlan", request).plan.moves)
        return _move_plans.plan(plan)

    def _list(self, listing: _listing.Listing, deadline: float | None = None) -> Iterator[Job]:
        for request in listing.requests:
            for page in self._transport.pages("ListJobs", request, deadline=deadline):
                yield from map(_results.job, listing.take(request, page))
                if listing.is_complete:
                    break
            if listing.is_complete:
                break
        yield from map(_results.job, listing.rest())

    def _get_many(self, ids: Sequence[str], deadline: float | None) -> tuple[Job, ...]:
        found = {job.id: job for job in self._list(_listing.Listing(_requests.list_jobs({"ids": ids})), deadline)}
        # A list leaves out an unknown id, where `get` raises the error for it.
        return tuple(found.get(job_id) or self.get(job_id) for job_id in ids)

    def _events(
        self,
        request: submit_pb2.WatchJobsRequest,
        first: submit_pb2.WatchJobsResponse,
        responses: Generator[submit_pb2.WatchJobsResponse, None, None],
        cursor: str,
    ) -> Generator[JobEvent, None, None]:
        yield from _results.events(first, cursor)
        while True:
            cursor = request.cursor
            with closing(responses):
                for response in responses:
                    yield from _results.events(response, cursor)
                    cursor = request.cursor
            responses = self._transport.stream("WatchJobs", request)  # A server that drains ends its streams.
