"""Request ids, which make a call safe to repeat. Each is stored in the transaction that does the call's work."""

from typing import NamedTuple

from berth_core.errors import AlreadyExistsError
from berth_ledger.db.database import Transaction


class RequestReusedError(AlreadyExistsError):
    def __init__(self, request_id: str, submitted: range | None) -> None:
        rest = "for other jobs. Use a new one."
        if submitted:  # Whoever repeats a call that got no answer must not take this for "submit it again".
            jobs = f"job {submitted[0]}" if len(submitted) == 1 else f"jobs {submitted[0]} to {submitted[-1]}"
            rest = (
                f"and submitted {jobs}. This request differs from that one, if only in an uploaded file or its time. "
                "To submit it as well, use a new id."
            )
        message = f'nothing was changed: the request id "{request_id}" was used before, {rest}'
        super().__init__("REQUEST_ID_REUSED", message)


class Request(NamedTuple):
    owner: str
    id: str = ""  # Empty if the caller gave none.
    digest: bytes = b""  # Of its content.


def earlier_answer(transaction: Transaction, request: Request) -> range | None:
    if not request.id:
        return None
    sql = "SELECT digest, first_id, id_count, received_at FROM requests WHERE owner = ? AND request_id = ?"
    for digest, first, count, received_at in transaction.query(sql, request.owner, request.id):
        if digest != request.digest:  # Only a submission's numbers are jobs.
            made_jobs = transaction.value("SELECT submitted_at FROM jobs WHERE id = ?", first) == received_at
            raise RequestReusedError(request.id, range(first, first + count) if made_jobs else None)
        return range(first, first + count)
    return None


def came_before(transaction: Transaction, request: Request, time: float) -> bool:
    sql = "SELECT received_at < ? FROM requests WHERE owner = ? AND request_id = ?"
    return bool(transaction.value(sql, time, request.owner, request.id))


def remember(transaction: Transaction, request: Request, answer: range) -> None:
    if request.id:
        columns = ("owner", "request_id", "digest", "first_id", "id_count", "received_at")
        transaction.insert("requests", columns, [(*request, answer.start, len(answer), transaction.now)])


def resume_at(transaction: Transaction, request: Request) -> int | None:
    """Return the job at which a call that writes in pieces goes on. None if it has not begun, or is done."""
    sql = "SELECT resume_at FROM requests WHERE owner = ? AND request_id = ?"
    found: int | None = transaction.value(sql, request.owner, request.id)
    return found


def note_progress(transaction: Transaction, request: Request, count: int, next_job: int | None) -> None:
    sql = "UPDATE requests SET id_count = ?, resume_at = ? WHERE owner = ? AND request_id = ?"
    transaction.execute(sql, count, next_job, request.owner, request.id)
