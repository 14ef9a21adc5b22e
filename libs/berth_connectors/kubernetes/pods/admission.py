"""Who may run where, and what the cluster's own admission has lately done to pods."""

import asyncio
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from berth_connectors.kubernetes.gpus.sharer_pod import on_gpu_nodes
from berth_connectors.previews import Objection, tolerating_all
from berth_core.model import Ability, Amounts, Shape
from berth_runtime.config.schema import KubernetesCluster

_EDIT_SECONDS = 60.0
# Each piece of news has every parked shape sampled again, so news goes out in batches.
_SWEEP_SECONDS, _NEWS_SECONDS = 10.0, 0.1
_SHAPES_REMEMBERED = 8192


class Account(NamedTuple):
    namespace: str
    service_account: str | None


class Evidence(Enum):
    """What the knowledge of a shape rests on."""

    STAND_IN = auto()  # A dry run of a pod that was made from the shape alone.
    TRIAL = auto()  # The same, but the next reservation, on whatever taints, is to bring a job's own pod.
    OWN_POD = auto()


class _Learned(NamedTuple):
    evidence: Evidence
    placing: Shape
    expected: Shape
    at: float


def needs_exec(shape: Shape) -> bool:
    return Ability.FILES in shape.rules.needs or Ability.INTERACTIVE in shape.rules.needs


class Admission:
    """What is known of a shape holds for any time limit, since a job may be sampled for without its own."""

    def __init__(self, settings: KubernetesCluster, context_namespace: str, on_change: Callable[[], None]) -> None:
        self._accounts = {user: Account(each.namespace, each.service_account) for user, each in settings.users.items()}
        self._default = Account(settings.namespace or context_namespace, settings.service_account)
        self._admits_unlisted_users = settings.admits_unlisted_users
        self._cluster = settings.name
        self._on_change = on_change
        self._mapped: dict[Shape, Shape | Objection] = {}
        self._objections: dict[tuple[str, Amounts], Objection] = {}
        self._exec_objections: dict[str, Objection] = {}  # By namespace.
        self._learned: dict[Shape, _Learned] = {}  # By mapped shape.
        # By the id of what `admit` returned, since that may equal the shape that another job was submitted with.
        self._originals: dict[int, tuple[Shape, _Learned]] = {}
        self._timed: dict[tuple[int, int], Shape] = {}  # By the id of the shape with no limit, and the limit.
        self._untimed: dict[int, Shape] = {}  # The way back, by id.
        self._has_news = False

    def account(self, user: str, namespace: str) -> Account | Objection:
        """Return where a user's job runs, or why it cannot. `namespace` is the one that the job names, if any."""
        account = self._accounts.get(user, self._default if self._admits_unlisted_users else None)
        if account is None:
            return Objection(
                f'the user "{user}" is not mapped to a namespace',
                f'Ask an operator to add "{user}" to the key "users" of the cluster "{self._cluster}".',
            )
        if namespace not in ("", account.namespace):
            return Objection(
                f'the job names the namespace "{namespace}", but its user is mapped to "{account.namespace}"',
                f'Submit it again without metadata.namespace, or ask an operator to map "{user}" to "{namespace}" '
                f'in the cluster "{self._cluster}".',
            )
        return account

    def mapped(self, shape: Shape) -> Shape | Objection:
        """Return a shape in its namespace, with no time limit. Notes are about such a one, or one made from it."""
        return self._mapped.get(shape) or self._map(shape)

    def admit(self, shape: Shape, *, expected: bool = False) -> Shape | Objection:
        mapped = self.mapped(shape)
        if isinstance(mapped, str):
            return mapped
        if (objection := self._exec_objections.get(mapped.rules.namespace)) and needs_exec(mapped):
            return objection
        if learned := self._learned.get(mapped):
            mapped = learned.expected if expected else learned.placing
        objection = self._objections.get((mapped.rules.namespace, mapped.requests))
        return objection or self._with_limit(mapped, shape.seconds)

    def evidence(self, mapped: Shape) -> Evidence | None:
        learned = self._learned.get(mapped)
        return learned.evidence if learned else None

    def source(self, reserved: Shape) -> Evidence | None:
        """Say what made `admit` return this in place of the job's own shape, if anything did."""
        found = self._originals.get(id(self._without_limit(reserved)))
        return found[1].evidence if found else None

    def note_objection(self, namespace: str, shape: Shape, objection: Objection, seconds: float) -> None:
        key = namespace, shape.requests
        if key not in self._objections:
            self._objections[key] = objection
            asyncio.get_running_loop().call_later(seconds, self._lapse_objection, key)

    def note_exec_objection(self, namespace: str, objection: Objection, seconds: float) -> None:
        def lapse() -> None:
            del self._exec_objections[namespace]
            self._on_change()

        if namespace not in self._exec_objections:
            self._exec_objections[namespace] = objection
            asyncio.get_running_loop().call_later(seconds, lapse)

    def note_edit(self, reserved: Shape, actual: Shape) -> None:
        """From now on, give jobs that were reserved like this what their pods turn out to need."""
        original = self._original(reserved)
        # Pods of one shape can be edited differently. Taking the larger amounts ends the back and forth.
        edited = Shape(larger_amounts(reserved.requests, actual.requests), actual.rules)
        if before := self._learned.get(original):
            edited = replace(edited, requests=larger_amounts(before.placing.requests, edited.requests))
        self._learn(original, Evidence.OWN_POD, edited, edited)
        self.tell()

    def end_trial(self, reserved: Shape) -> None:
        """If it taught nothing, go back to what the stand-in did."""
        original = self._original(reserved)
        if (learned := self._learned.get(original)) and learned.evidence is Evidence.TRIAL:
            self._learn(original, Evidence.OWN_POD, _loosened(original, learned.expected), learned.expected)
            self.tell()

    def note_preview(self, mapped: Shape, previewed: Shape) -> None:
        if mapped not in self._learned:
            expected = replace(
                mapped, requests=larger_amounts(mapped.requests, previewed.requests), rules=previewed.rules
            )
            placing = _loosened(mapped, expected)
            self._learn(mapped, Evidence.STAND_IN, placing, expected)
            if placing != mapped:
                self.tell()

    def open_trial(self, mapped: Shape) -> None:
        learned = self._learned[mapped]
        self._learn(mapped, Evidence.TRIAL, tolerating_all(learned.placing), learned.expected)
        self.tell()

    def tell(self) -> None:
        """Have the jobs that found no room tried again."""
        if not self._has_news:
            self._has_news = True
            asyncio.get_running_loop().call_later(_NEWS_SECONDS, self._send_news)

    def _send_news(self) -> None:
        self._has_news = False
        self._on_change()

    def _learn(self, original: Shape, evidence: Evidence, placing: Shape, expected: Shape) -> None:
        if not self._learned:
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        is_edited = placing != original
        learned = _Learned(evidence, placing if is_edited else original, expected, time.monotonic())
        self._learned[original] = learned
        if is_edited:
            if len(self._originals) >= _SHAPES_REMEMBERED:
                del self._originals[next(iter(self._originals))]
            self._originals[id(placing)] = original, learned

    def _original(self, reserved: Shape) -> Shape:
        reserved = self._without_limit(reserved)
        found = self._originals.get(id(reserved))
        return found[0] if found else reserved

    def _with_limit(self, shape: Shape, seconds: int) -> Shape:
        if not seconds:
            return shape
        if (timed := self._timed.get((id(shape), seconds))) is None:
            if len(self._timed) >= _SHAPES_REMEMBERED:
                del self._untimed[id(self._timed.pop(next(iter(self._timed))))]
            timed = self._timed[id(shape), seconds] = replace(shape, seconds=seconds)
            self._untimed[id(timed)] = shape
        return timed

    def _without_limit(self, shape: Shape) -> Shape:
        return self._untimed.get(id(shape)) or (replace(shape, seconds=0) if shape.seconds else shape)

    def _sweep(self) -> None:
        oldest, count = time.monotonic() - _EDIT_SECONDS, len(self._learned)
        self._learned = {shape: each for shape, each in self._learned.items() if each.at > oldest}
        if self._learned:
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        if len(self._learned) < count:
            self.tell()

    def _map(self, shape: Shape) -> Shape | Objection:
        if len(self._mapped) >= _SHAPES_REMEMBERED:
            self._mapped.clear()
        account = self.account(shape.rules.user, shape.rules.namespace)
        self._mapped[shape] = (
            account
            if isinstance(account, str)
            else on_gpu_nodes(Shape(shape.requests, replace(shape.rules, namespace=account.namespace)))
        )
        return self._mapped[shape]

    def _lapse_objection(self, key: tuple[str, Amounts]) -> None:
        del self._objections[key]
        self._on_change()


def larger_amounts(first: Amounts, second: Amounts) -> Amounts:
    return tuple(dict(sorted(first + second)).items())


def _loosened(shape: Shape, previewed: Shape) -> Shape:
    """Take only what opens nodes. A job's own pod may be spared the rest, and must get the chance to show that."""
    own, new = shape.rules, previewed.rules
    rules = replace(
        own,
        tolerations=tuple(dict.fromkeys(own.tolerations + new.tolerations)),
        node_selector=tuple(each for each in own.node_selector if each in new.node_selector),
        required_nodes=own.required_nodes if own.required_nodes == new.required_nodes else None,
    )
    return replace(shape, rules=rules)
