"""The gateways at which joined clusters' lanes end, and how a service follows them."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from berth_api.v1.tunnel_pb2 import LANE_BULK, LANE_PLACEMENT, SetRoutesRequest
from berth_core.errors import RefusedError, UnavailableError
from berth_ledger.db.database import Ledger, Transaction

if TYPE_CHECKING:
    from berth_ledger.invitations import Invited

log = logging.getLogger(__name__)

_REST_SECONDS = 0.05  # Between two reads, however often one is asked for.
# In case an announcement is missed.
_POLL_SECONDS, _UNINVITED_POLL_SECONDS = 1.0, 10.0


class Snapshot(NamedTuple):
    began: float  # By the monotonic clock. It has every change made before then.
    routes: SetRoutesRequest
    clusters: Sequence["Invited"] = ()
    secret_digests: Set[bytes] = frozenset()  # Of every invitation, so none means that no cluster was ever invited.
    sessions: Set[str] = frozenset()


def take(transaction: Transaction, certificate: bytes, lane: int, gateway: str, incarnation: int, session: str) -> None:
    """Give a lane to a new session of the agent whose certificate has this digest."""
    from berth_ledger import invitations

    cluster = invitations.confirm(transaction, certificate)
    if transaction.value("SELECT 1 FROM lanes WHERE cluster = ? AND incarnation > ?", cluster, incarnation):
        raise RefusedError(
            "LATER_AGENT",
            f'an agent that started later serves cluster "{cluster}", from a copy of this state folder. Stop this one, '
            f'or run "berth clusters revoke {cluster}" and invite it again.',
        )
    transaction.execute(
        "DELETE FROM lanes WHERE cluster = ? AND (lane = ? OR incarnation < ?)", cluster, lane, incarnation
    )
    columns = ("cluster", "lane", "gateway", "incarnation", "session")
    transaction.insert("lanes", columns, [(cluster, lane, gateway, incarnation, session)])
    transaction.announce("routes")


def release(transaction: Transaction, session: str) -> None:
    if transaction.query("DELETE FROM lanes WHERE session = ? RETURNING 1", session):
        transaction.announce("routes")


def read(transaction: Transaction, began: float) -> Snapshot:
    routes = SetRoutesRequest(read_at=transaction.now)
    digests = {bytes(digest) for (digest,) in transaction.query("SELECT digest FROM invitations")}
    if not digests:
        return Snapshot(began, routes)
    from berth_ledger import invitations  # It loads the library for certificates.

    clusters = invitations.served(transaction)
    for each in clusters:
        routes.routes.add(
            cluster=each.cluster,
            gateway=each.gateways.get(LANE_PLACEMENT),
            bulk_gateway=each.gateways.get(LANE_BULK),
            issuers=b"".join(map(_issuer, each.certificates)),
            labels=each.labels,
        )
    sessions = {session for (session,) in transaction.query("SELECT session FROM lanes")}
    return Snapshot(began, routes, clusters, digests, sessions)


@functools.lru_cache(maxsize=4096)
def _issuer(chain: bytes) -> bytes:
    from berth_runtime.rpc.issuing import issuer_of

    return issuer_of(chain)


@contextlib.asynccontextmanager
async def following(ledger: Ledger, use: Callable[[Snapshot], None]) -> AsyncIterator[Callable[[], None]]:
    """Hand `use` a snapshot before the block begins, and after each change. Yield a way to ask for another."""
    wanted, problem = asyncio.Event(), ""

    async def look() -> float:
        """Return the seconds until the next look, if nothing asks for one."""
        nonlocal problem
        wanted.clear()
        try:
            use(snapshot := await ledger.read(read, time.monotonic()))
        except Exception as error:  # The routes stay as they were.
            if repr(error) != problem:
                fault = None if isinstance(error, UnavailableError) else error
                log.warning("cannot read the routes to joined clusters: %s; trying again", error, exc_info=fault)
            problem = repr(error)
            return _POLL_SECONDS
        problem = ""
        return _POLL_SECONDS if snapshot.secret_digests else _UNINVITED_POLL_SECONDS

    async def follow(seconds: float) -> None:
        while True:
            await asyncio.sleep(_REST_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(wanted.wait(), seconds)
            seconds = await look()

    with ledger.listen("routes", wanted.set):
        follower = asyncio.create_task(follow(await look()))
        try:
            yield wanted.set
        finally:
            follower.cancel()
            await asyncio.gather(follower, return_exceptions=True)
