"""Who may run where, and what the cluster's own admission has lately done to pods."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from berth_core.model import Amounts, Shape
from berth_runtime.config.schema import KubernetesCluster

_QUOTA_SECONDS = 3.0
_EDIT_SECONDS = 60.0
_SHAPES_REMEMBERED = 8192


class Account(NamedTuple):
    namespace: str
    service_account: str | None


class Admission:
    def __init__(self, settings: KubernetesCluster, context_namespace: str, on_lapse: Callable[[], None]) -> None:
        self._accounts = {user: Account(each.namespace, each.service_account) for user, each in settings.users.items()}
        self._default = Account(settings.namespace or context_namespace, settings.service_account)
        self._admits_unlisted_users = settings.admits_unlisted_users
        self._on_lapse = on_lapse
        self._mapped: dict[Shape, Shape | str] = {}
        self._over_quota: dict[tuple[str, Amounts], str] = {}
        self._edited: dict[Shape, Shape] = {}
        self._originals: dict[Shape, Shape] = {}

    def account(self, user: str, namespace: str) -> Account | str:
        """Return where a user's job runs, or why it cannot. `namespace` is the one that the job names, if any."""
        account = self._accounts.get(user, self._default if self._admits_unlisted_users else None)
        if account is None:
            return f'the user "{user}" is not mapped to a namespace'
        if namespace not in ("", account.namespace):
            return f'the job names the namespace "{namespace}", but its user is mapped to "{account.namespace}"'
        return account

    def admit(self, shape: Shape) -> Shape | str:
        mapped = self._mapped.get(shape) or self._map(shape)
        if isinstance(mapped, str):
            return mapped
        edited = self._edited.get(mapped, mapped)
        return self._over_quota.get((edited.rules.namespace, edited.requests), edited)

    def note_quota(self, namespace: str, shape: Shape, words: str) -> None:
        key = namespace, shape.requests
        if key not in self._over_quota:
            self._over_quota[key] = f'the namespace "{namespace}" has {words}'
            asyncio.get_running_loop().call_later(_QUOTA_SECONDS, self._lapse_quota, key)

    def note_edit(self, reserved: Shape, actual: Shape) -> None:
        """From now on, give jobs that were reserved like this what their pods turn out to need."""
        original = self._originals.get(reserved, reserved)
        if original not in self._edited:
            asyncio.get_running_loop().call_later(_EDIT_SECONDS, self._lapse_edit, original)
        # Pods of one shape can be edited differently. Taking the larger amounts ends the back and forth.
        requests = larger_amounts(self._edited.get(original, original).requests, actual.requests)
        edited = self._edited[original] = Shape(requests, actual.rules)
        if len(self._originals) >= _SHAPES_REMEMBERED:
            del self._originals[next(iter(self._originals))]
        self._originals[edited] = original

    def is_edited(self, shape: Shape) -> bool:
        return shape in self._originals

    def _map(self, shape: Shape) -> Shape | str:
        if len(self._mapped) >= _SHAPES_REMEMBERED:
            self._mapped.clear()
        account = self.account(shape.rules.user, shape.rules.namespace)
        self._mapped[shape] = (
            account
            if isinstance(account, str)
            else Shape(shape.requests, replace(shape.rules, namespace=account.namespace))
        )
        return self._mapped[shape]

    def _lapse_quota(self, key: tuple[str, Amounts]) -> None:
        del self._over_quota[key]
        self._on_lapse()

    def _lapse_edit(self, original: Shape) -> None:
        del self._edited[original]
        self._on_lapse()


def larger_amounts(first: Amounts, second: Amounts) -> Amounts:
    return tuple(dict(sorted(first + second)).items())
