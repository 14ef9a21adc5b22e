"""Reads the file that `berth apply` takes."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from berth_core.error_text import describe, nearest, shorten
from berth_core.errors import InputError
from berth_core.queue.limit_parsing import read_amounts, require_weights
from berth_core.queue.limits import WHOLE_POOL, Limit
from berth_core.syntax.yaml_json import load_documents
from berth_ledger.sharing.declared import DeclaredPool
from berth_ledger.sharing.limits import LimitKind
from berth_ledger.sharing.pools import PoolState
from berth_runtime.rpc.identity import checked_name

MAX_BYTES = 2**20
MAX_LIMITS = 5000  # They are changed in one transaction, for which all other writes wait.
MAX_AMOUNTS = 25_000

_STATES = {state.name.lower(): state for state in PoolState}
_SECTIONS = {"quotas": LimitKind.QUOTA, "shares": LimitKind.SHARE}
_POOL_KEYS = ("state", "wholePoolQuota", *_SECTIONS)
_FORM = '"pools: {NAME: {quotas: {USER: {cpu: 4}}}}"'


def read_state_file(content: bytes, filename: str, pool_names: Collection[str]) -> dict[str, DeclaredPool]:
    if len(content) > MAX_BYTES:
        raise InputError(f"{filename} is larger than {MAX_BYTES >> 20} MiB; give each pool a file of its own")
    documents = load_documents(content, filename)
    if len(documents) != 1:
        found = f"has {len(documents)} documents" if documents else "is empty"
        raise InputError(f"{filename} {found}; write one mapping, such as {_FORM}")
    with _at(filename):
        top = _mapping(documents[0], f"the form {_FORM}", ("pools",))
        if not top.get("pools"):
            raise InputError(f"it names no pool; write one such as {_FORM}")
        with _at("pools"):
            named = _mapping(top["pools"], "each pool's name as a key", pool_names, "pool")
        reader = _Reader()
        return {name: reader.pool(f"pools.{name}", value) for name, value in named.items()}


class _Reader:
    """Counts as it goes, since aliases can make a small file name very many limits."""

    def __init__(self) -> None:
        self._limits = self._amounts = 0

    def pool(self, place: str, value: object) -> DeclaredPool:
        with _at(place):
            fields = _mapping(value, f"the keys {', '.join(_POOL_KEYS)}", _POOL_KEYS)
        state = _STATES.get(fields["state"]) if isinstance(fields.get("state"), str) else None
        if "state" in fields and not state:
            raise InputError(f"{place}.state: {describe(fields['state'])} is no state; use {', '.join(_STATES)}")
        limits: dict[LimitKind, dict[str, Limit]] = {kind: {} for kind in _SECTIONS.values()}
        if "wholePoolQuota" in fields:
            with _at(f"{place}.wholePoolQuota"):
                limits[LimitKind.QUOTA][WHOLE_POOL] = self._limit(fields["wholePoolQuota"], LimitKind.QUOTA)
        for section, kind in _SECTIONS.items():
            with _at(f"{place}.{section}"):
                users = _mapping(fields.get(section, {}), 'each user\'s name, or "default", as a key')
            for user, amounts in users.items():
                # A name that may be a secret is not quoted.
                with _at(f"{place}.{section}.{'berth_...' if user.startswith('berth_') else shorten(user)}"):
                    limits[kind][checked_name(user, "a user's")] = self._limit(amounts, kind)
        return DeclaredPool(state, limits)

    def _limit(self, value: object, kind: LimitKind) -> Limit:
        quantities = _mapping(value, "resources and their amounts, such as {cpu: 4, memory: 16Gi}")
        self._limits += 1
        self._amounts += len(quantities)
        if self._limits > MAX_LIMITS or self._amounts > MAX_AMOUNTS:
            raise InputError(
                f"a file may have {MAX_LIMITS:,} limits with {MAX_AMOUNTS:,} amounts in all; "
                'give each pool a file of its own, or let users fall back on "default"'
            )
        amounts = read_amounts(quantities) if quantities else {}
        if kind is LimitKind.SHARE:
            require_weights(amounts)
        return amounts


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _mapping(value: object, wanted: str, known: Collection[str] | None = None, what: str = "key") -> dict[str, Any]:
    if value is None:  # As a file that was cut short often ends.
        raise InputError("it has no value. Is the file cut short? If you mean none, write {}")
    if not isinstance(value, dict):
        raise InputError(f"this is {describe(value)}; write a mapping with {wanted}")
    for key in value:
        if known is not None and key not in known:
            advice = f'did you mean "{meant}"?' if (meant := nearest(key, known)) else f"use one of: {', '.join(known)}"
            raise InputError(f"there is no {what} {describe(key)}; {advice}")
    return value
