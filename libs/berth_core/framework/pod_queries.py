"""Which pods a rule counts, as a value that can key a cache and be looked up in an index."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from berth_core.model import HostConstraint, PodTerm, Rules, Selector, Value
from berth_core.syntax.selectors import matches

Namespaces = Mapping[str, Mapping[str, str]]  # Their labels, by name.
# A query names some clues, and every pod that it selects has one feature of each. `None` is a feature of all pods.
Clue = Collection[Hashable]
T = TypeVar("T", bound=Hashable)


def namespace_of(rules: Rules) -> str:
    return rules.namespace or "default"


def is_exclusive(constraints: Iterable[HostConstraint]) -> bool:
    return any(each.kind == "ExclusiveHost" and not each.soft for each in constraints)


def features_of(pod: Rules) -> set[Hashable]:
    """Two kinds of feature may be equal by chance, which only makes an index offer one more candidate."""
    found: set[Hashable] = {None, ("", namespace_of(pod)), *pod.labels, *dict(pod.labels)}
    for port in pod.host_ports:
        found.add(port.port)
    for constraint in pod.host_constraints:
        found.update((constraint.kind, constraint.set_name))
    return found


class PodQuery(Value, frozen=True):
    """Selects every pod. Subclasses select fewer."""

    def selects(self, pod: Rules, namespaces: Namespaces) -> bool:
        return True

    def clues(self) -> list[Clue]:
        return [(None,)]


class ByLabels(PodQuery, frozen=True):
    selector: Selector | None  # None selects no pod.
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None = None
    terminating_too: bool = True

    @classmethod
    def of(cls, term: PodTerm, owner: Rules) -> "ByLabels":
        if term.namespaces or term.namespace_selector is not None:
            return cls(term.selector, term.namespaces, term.namespace_selector)
        return cls(term.selector, (namespace_of(owner),))

    def selects(self, pod: Rules, namespaces: Namespaces) -> bool:
        if self.selector is None or (pod.terminating and not self.terminating_too):
            return False
        if (namespace := namespace_of(pod)) not in self.namespaces:
            labels = namespaces.get(namespace) or {"kubernetes.io/metadata.name": namespace}
            if self.namespace_selector is None or not matches(self.namespace_selector, labels):
                return False
        return matches(self.selector, dict(pod.labels))

    def clues(self) -> list[Clue]:
        if self.selector is None:
            return [()]
        found: list[Clue] = [
            [(each.key, value) for value in each.values] for each in self.selector if each.operator == "In"
        ]
        found += [(each.key,) for each in self.selector if each.operator == "Exists"]
        found.append([("", name) for name in self.namespaces] if self.namespace_selector is None else (None,))
        return found


class AllOf(PodQuery, frozen=True):
    queries: tuple[PodQuery, ...]

    def selects(self, pod: Rules, namespaces: Namespaces) -> bool:
        return all(query.selects(pod, namespaces) for query in self.queries)

    def clues(self) -> list[Clue]:
        return [clue for query in self.queries for clue in query.clues()]


class FeatureIndex(Generic[T]):
    """Pods are filed under all their features, and queries under one of their clues. Each can then find the other."""

    def __init__(self) -> None:
        self._filed: dict[Hashable, dict[T, None]] = {}

    def add(self, item: T, features: Iterable[Hashable]) -> None:
        for feature in features:
            self._filed.setdefault(feature, {})[item] = None

    def remove(self, item: T, features: Iterable[Hashable]) -> None:
        for feature in features:
            if (items := self._filed.get(feature)) is not None:
                items.pop(item, None)
                if not items:
                    del self._filed[feature]

    def under(self, features: Iterable[Hashable]) -> Collection[T]:
        """Return, oldest first for each feature, what is filed under any of these."""
        found: dict[T, None] = {}
        for feature in features:
            if feature in self._filed:
                found.update(self._filed[feature])
        return found

    def rarest_clue(self, query: PodQuery) -> Clue:
        return min(query.clues(), key=lambda clue: sum([len(self._filed.get(feature, ())) for feature in clue]))

    def candidates(self, query: PodQuery) -> Iterator[T]:
        """In an index of pods, yield those that a query may select."""
        return iter(self.under(self.rarest_clue(query)))
