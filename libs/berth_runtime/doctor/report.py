"""What `berth doctor` reports, and how to gather it in bounded time."""

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable

from berth_api.v1 import status_pb2 as pb
from berth_api.v1.status_pb2 import Check as Check
from berth_core.errors import InputError, UnavailableError

log = logging.getLogger(__name__)

Examiner = Callable[[], Awaitable[list[Check]]]
CHECK_SECONDS = 4.0


def fine(topic: str, message: str) -> Check:
    return Check(topic=topic, verdict=pb.VERDICT_OK, message=message)


def warning(topic: str, message: str) -> Check:
    return Check(topic=topic, verdict=pb.VERDICT_WARNING, message=message)


def fault(topic: str, message: str) -> Check:
    return Check(topic=topic, verdict=pb.VERDICT_FAULT, message=message)


def about(subject: str, checks: Iterable[Check]) -> list[Check]:
    """Name the subject of those that have none."""
    named = list(checks)
    for check in named:
        check.subject = check.subject or subject
    return named


async def bounded(topic: str, checks: Awaitable[list[Check]], remedy: str) -> list[Check]:
    """A check that fails or hangs is a finding, and does not cost the others."""
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            return await checks
    except TimeoutError:
        return [fault(topic, f"no answer in {CHECK_SECONDS:g} s. {remedy}")]
    except (InputError, UnavailableError) as error:
        return [fault(topic, line) for line in str(error).splitlines()]
    except Exception as error:
        log.exception("cannot check the %s", topic)
        # Not the error's own text, which may hold a secret.
        return [fault(topic, f"the check failed with {type(error).__name__}. {remedy}")]


async def blocking(topic: str, work: Callable[[], list[Check]], remedy: str) -> list[Check]:
    """Like `bounded`, in a thread. An executor's thread would hold up the exit for as long as it hangs."""
    outcome = concurrent.futures.Future[list[Check]]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=f"check-{topic}", daemon=True).start()
    return await bounded(topic, asyncio.wrap_future(outcome), remedy)


async def together(groups: Iterable[Awaitable[list[Check]]]) -> list[Check]:
    return [check for group in await asyncio.gather(*groups) for check in group]
