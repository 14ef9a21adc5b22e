"""The Sharing service's calls."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from berth_api.v1 import sharing_pb2 as pb
from berth_core.error_text import describe, nearest, shorten
from berth_core.errors import InputError, NotFoundError
from berth_core.queue.limit_parsing import read_amounts, read_resource, require_weights
from berth_core.queue.limits import DEFAULT_USER, RANKED_RESOURCES, WHOLE_POOL, Limit, bounds_of
from berth_core.syntax.quantities import is_bytes
from berth_ledger import audit, tokens
from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.sharing import declared, job_counts, limit_changes, limits, pools
from berth_ledger.sharing.declared import DeclaredPool, Difference
from berth_ledger.sharing.limit_changes import Change
from berth_ledger.sharing.limits import LimitKind
from berth_ledger.sharing.pools import PoolState
from berth_runtime.config.schema import Config, Pool
from berth_runtime.rpc.identity import caller, checked_name, require_admin
from berth_runtime.server.interceptor import Context
from berth_submit.api import sharing_reports
from berth_submit.api.sharing_reports import Scope
from berth_submit.authors import administrator
from berth_submit.state_file import read_state_file

log = logging.getLogger(__name__)

_MAX_WARNINGS = 20
_FEWEST_LIKELY_BYTES = 2**20


async def store_pools(config: Config, ledger: Ledger) -> None:
    stranded = await ledger.write(pools.store, config.all_pools, config.default_pool_name)
    for name, count in stranded.items():
        log.warning(
            'the pool "%s" has left the configuration with %d unfinished job(s), and none of them will start. '
            'Put it back, or run "berth cancel --pool %s".',
            *(name, count, name),
        )


class SharingServicer:
    def __init__(self, config: Config, ledger: Ledger) -> None:
        self._config = config
        self._ledger = ledger

    async def ListPools(self, request: pb.ListPoolsRequest, context: Context) -> pb.ListPoolsResponse:
        return pb.ListPoolsResponse(pools=await self._ledger.read(sharing_reports.of_pools, self._config.all_pools))

    async def SetPoolState(self, request: pb.SetPoolStateRequest, context: Context) -> pb.SetPoolStateResponse:
        by = administrator("start, pause and stop pools", request.reason)
        pool = self._pool(request.pool)
        if request.state not in map(int, PoolState):
            raise InputError("a pool's state must be active, paused or stopped. Name one of them.")
        state = PoolState(request.state)
        await self._ledger.write(_set_state, by, pool.name, state)
        log.info('%s made the pool "%s" %s', by.name, pool.name, state.name.lower())
        (now,) = await self._ledger.read(sharing_reports.of_pools, [pool])
        return pb.SetPoolStateResponse(pool=now)

    async def GetLimit(self, request: pb.GetLimitRequest, context: Context) -> pb.GetLimitResponse:
        kind, owner, scope = _kind(request), _owner(request.subject), self._scope(request.subject)
        return pb.GetLimitResponse(report=await self._ledger.read(sharing_reports.of_limit, kind, owner, scope))

    async def SetLimit(self, request: pb.SetLimitRequest, context: Context) -> pb.SetLimitResponse:
        (by, change), scope, amounts = _change(request), self._scope(request.subject), read_amounts(request.amounts)
        if change.kind is LimitKind.SHARE:
            require_weights(amounts)

        def merge(transaction: Transaction) -> bool:
            with limit_changes.audited(transaction, by, change, "set"):
                return limit_changes.merge(transaction, change, amounts)

        overridden = await self._ledger.write(merge)
        report = await self._report(change, scope, f"set {amounts} in")
        report.warnings.extend(_doubts(change.kind, amounts, scope.top))
        if change.owner not in (WHOLE_POOL, DEFAULT_USER, change.by):
            doubts = await self._ledger.read(_doubts_on_users, [change.owner], self._config, "The limit was stored. ")
            report.warnings.extend(doubts)
        if overridden:
            report.warnings.append(
                f'this has no effect now: a {change.kind.name.lower()} that names the pool "{scope.top.name}" '
                f"overrides one that names no pool. Repeat this with --pool {scope.top.name}."
            )
        return pb.SetLimitResponse(report=report)

    async def DeleteLimit(self, request: pb.DeleteLimitRequest, context: Context) -> pb.DeleteLimitResponse:
        (by, change), scope = _change(request), self._scope(request.subject)
        resources = {read_resource(name) for name in request.resources}

        def delete(transaction: Transaction) -> bool:
            with limit_changes.audited(transaction, by, change, "delete"):
                return limit_changes.delete(transaction, change, resources)

        was_set = await self._ledger.write(delete)
        report = await self._report(change, scope, f"deleted {sorted(resources) or 'all'} from")
        if not was_set:
            report.warnings.append(
                f'nothing was deleted: no such {change.kind.name.lower()} is set in pool "{scope.top.name}"'
            )
        return pb.DeleteLimitResponse(report=report)

    async def ApplyState(self, request: pb.ApplyStateRequest, context: Context) -> pb.ApplyStateResponse:
        author = administrator("apply a file of limits and pool states", request.reason)
        name, names = shorten(request.filename) or "the file", self._config.pool_names
        wanted = await self._ledger.in_turn(lambda: read_state_file(request.content, name, names))
        if request.dry_run:
            differences = await self._ledger.read(declared.compare, wanted)
        else:
            differences = await self._ledger.write(declared.apply, wanted, author, request.prune)
            log.info("%s applied %r, with %d change(s)", author.name, name, len(differences))
        response = pb.ApplyStateResponse()
        for pool, kind, owner, resource, before, after in differences:
            number: Any = kind
            response.differences.add(pool=pool, kind=number, user=owner, resource=resource, before=before, after=after)
        if not request.prune and (removed := declared.removals(differences)):
            response.warnings.append(f"{removed}, so applying it needs --prune")
        response.warnings.extend(await self._ledger.read(self._doubts_on_file, wanted, differences, author.user))
        return response

    def _doubts_on_file(
        self, transaction: Transaction, wanted: Mapping[str, DeclaredPool], differences: list[Difference], by: str
    ) -> list[str]:
        changed = dict.fromkeys((each.pool, each.kind, each.owner) for each in differences if each.after)
        doubts = [
            f'the pool "{name}" has limits, and is left as it is since the file does not name it'
            for name in self._config.pool_names
            if name not in wanted and any(limits.any_in_force(transaction, kind, name) for kind in LimitKind)
        ]
        doubts += [
            f"the {kind.name.lower()} of {owner or 'all users'}: {doubt}"
            for pool, kind, owner in changed
            if kind
            for doubt in _doubts(kind, wanted[pool].limits[kind][owner], self._pool(pool))
        ]
        users = sorted({owner for _, _, owner in changed} - {WHOLE_POOL, by})
        doubts += _doubts_on_users(transaction, users, self._config)
        return doubts[:_MAX_WARNINGS] + ["there are more warnings"] * (len(doubts) > _MAX_WARNINGS)

    async def GetUsage(self, request: pb.GetUsageRequest, context: Context) -> pb.GetUsageResponse:
        if request.all_users:
            require_admin("see every user's usage")
            if request.subject.user or request.subject.whole_pool:
                raise InputError("ask for one user, the whole pool or all users, not for two of them")
        owner, scope = None if request.all_users else _owner(request.subject), self._scope(request.subject)
        return await self._ledger.read(sharing_reports.of_usage, owner, scope, request.page_token)

    async def _report(self, change: Change, scope: Scope, deed: str) -> pb.LimitReport:
        what = f"{change.kind.name.lower()} of {change.owner or 'all users'}"
        log.info('%s %s the %s in pool "%s", with the reason %r', change.by, deed, what, scope.top.name, change.reason)
        return await self._ledger.read(sharing_reports.of_limit, change.kind, change.owner, scope)

    def _scope(self, subject: pb.Subject) -> Scope:
        top = self._pool(subject.pool or self._config.default_pool_name)
        return Scope([top] if subject.pool else self._config.all_pools, top)

    def _pool(self, name: str) -> Pool:
        for pool in self._config.all_pools:
            if pool.name == name:
                return pool
        message = f"there is no pool {describe(name)}; use one of: {', '.join(self._config.pool_names)}"
        raise NotFoundError("NO_SUCH_POOL", message)


def _set_state(transaction: Transaction, by: audit.Author, pool: str, state: PoolState) -> None:
    def look() -> audit.Values:
        return {"state": pools.state(transaction, pool).name.lower()}

    with audit.change(transaction, by, "pool.set-state", pool, look):
        pools.set_state(transaction, pool, state)


def _kind(request: pb.GetLimitRequest | pb.SetLimitRequest | pb.DeleteLimitRequest) -> LimitKind:
    if request.kind not in map(int, LimitKind):
        raise InputError("a limit's kind must be share or quota. Name one of them.")
    kind = LimitKind(request.kind)
    if kind is LimitKind.SHARE and request.subject.whole_pool:
        raise InputError('a whole pool has no share. Name a user, or "default" for all who have none.')
    return kind


def _owner(subject: pb.Subject) -> str:
    if subject.whole_pool:
        if subject.user:
            raise InputError("name a user or the whole pool, not both")
        return WHOLE_POOL
    if subject.user in ("", caller.get().user):
        return caller.get().user
    require_admin("see another user's limits and usage")
    return checked_name(subject.user, "a user's")


def _change(request: pb.SetLimitRequest | pb.DeleteLimitRequest) -> tuple[audit.Author, Change]:
    by, subject = administrator("change shares and quotas", request.reason), request.subject
    if not subject.user and not subject.whole_pool:
        raise InputError('nothing was changed: name a user, or "default" for all who have no limit of their own')
    return by, Change(_kind(request), subject.pool, _owner(subject), by.name, by.reason)


def _doubts(kind: LimitKind, amounts: Limit, pool: Pool) -> Iterator[str]:
    ranked = RANKED_RESOURCES[pool.dru_mode]
    for resource, amount in sorted(bounds_of(amounts).items()):
        if is_bytes(resource) and 0 < amount < _FEWEST_LIKELY_BYTES:
            yield f"{resource} was set to only {amount:,} bytes. For more, add a suffix such as Mi or Gi."
        if kind is LimitKind.SHARE and resource not in ranked:
            yield (
                f'a share of {resource} has no effect in pool "{pool.name}", whose druMode "{pool.dru_mode}" '
                f"ranks by {' and '.join(ranked)} only."
            )


def _mapped_users(config: Config) -> set[str]:
    """Return the users whom a cluster gives an account, and the teams."""
    return {*config.teams, *(user for cluster in config.clusters for user in getattr(cluster, "users", ()))}


def _doubts_on_users(transaction: Transaction, users: Iterable[str], config: Config, outcome: str = "") -> list[str]:
    """A limit may be set before its user comes, so a name that is not known is no error."""
    known = {*_mapped_users(config), *tokens.owners(transaction), DEFAULT_USER}
    strangers = (user for user in users if user not in known and not job_counts.has_submitted(transaction, user))
    return [
        f'no user "{user}" is known: none of that name has a token or a job. {outcome}'
        + (f'Did you mean "{meant}"?' if (meant := nearest(user, known)) else "Check the name.")
        for user in itertools.islice(strangers, _MAX_WARNINGS + 1)
    ]
