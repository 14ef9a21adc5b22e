"""What a list takes beyond the filter that it shares with watches and cancels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from google.protobuf.timestamp_pb2 import Timestamp

from berth import _requests
from berth._errors import BerthError
from berth._messages import as_list, as_text, refusal, wrong_type
from berth._types import JobFilter
from berth_api.v1.job_pb2 import Job
from berth_api.v1.submit_pb2 import ListJobsRequest, ListJobsResponse

Moment = datetime | timedelta  # A time, or an age.


@dataclass
class Listing:
    """Takes the pages of its requests until it is complete, and gives their jobs back in the order asked for."""

    requests: Sequence[ListJobsRequest]
    wanted: int | None = None  # How many more.
    held: list[Job] | None = None  # Jobs that come newest first, and are to go out oldest first.

    @property
    def is_complete(self) -> bool:
        return self.wanted == 0

    def take(self, request: ListJobsRequest, page: ListJobsResponse) -> Iterable[Job]:
        narrowed = request.newest_first or request.name or request.HasField("since") or request.HasField("until")
        if narrowed and not page.searched:
            message = "this mesh is too old to list jobs by name, by time or from the newest. Upgrade it."
            raise BerthError(message, "UNIMPLEMENTED")
        jobs = page.jobs[: self.wanted]
        if self.wanted is not None:
            self.wanted -= len(jobs)
        if self.held is None:
            return jobs
        self.held += jobs
        return ()

    def rest(self) -> Iterable[Job]:
        return reversed(self.held or ())


def listing(
    where: JobFilter, name: str | None, since: Moment | None, until: Moment | None, last: int | None, newest_first: bool
) -> Listing:
    if last is not None and (isinstance(last, bool) or not isinstance(last, int)):
        raise wrong_type("last", "a whole number", last)
    if last is not None and last < 1:
        raise refusal("last", "it must be 1 or more")
    if name == "":
        raise refusal("name", 'it is empty; give a pattern such as "train-*", or leave it out')
    backwards = bool(newest_first or last)
    if backwards and (ids := where.get("ids")) is not None:  # A long list of them goes in several requests.
        where = where.copy()
        where["ids"] = sorted(as_list(ids, "ids"), key=lambda text: (len(text), text), reverse=True)
    search = ListJobsRequest(
        name="" if name is None else as_text(name, "name"),
        since=timestamp(since, "since"),
        until=timestamp(until, "until"),
        newest_first=backwards,
        page_size=min(last or 0, _requests.PAGE_SIZE),
    )
    requests = _requests.list_jobs(where)
    for request in requests:
        request.MergeFrom(search)
    return Listing(requests, last, [] if last and not newest_first else None)


def timestamp(moment: Moment | None, place: str) -> Timestamp | None:
    if moment is None:
        return None
    if not isinstance(moment, datetime | timedelta):
        raise wrong_type(place, "a datetime, or a timedelta for an age", moment)
    stamp = Timestamp()
    try:
        stamp.FromDatetime(datetime.now(UTC) - moment if isinstance(moment, timedelta) else moment.astimezone(UTC))
    except (OverflowError, ValueError):
        raise refusal(place, "it lies outside the calendar; give a nearer time") from None
    return stamp
