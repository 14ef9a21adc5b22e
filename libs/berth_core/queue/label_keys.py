"""Leaves out of waiting jobs' scheduling keys the labels that no rule selects, and tells when a key must change."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from berth_core.model import Selector, decode_shape
from berth_core.queue.backoff import SchedulingKey
from berth_core.syntax.selected_labels import EVERY_LABEL, SelectedLabels, SelectorCounts, selectors_of


@dataclass(slots=True, eq=False)
class _Kind:
    """The waiting jobs that are equal in all their labels, too."""

    full: SchedulingKey
    labels: tuple[tuple[str, str], ...]
    selectors: list[Selector]
    reduced: SchedulingKey | None = None  # Once that has been worked out.
    job_ids: set[int] = field(default_factory=set)


class LabelKeys:
    """A label counts if a waiting job's rule selects it, or if the fleet says so. Until it has, every label does."""

    def __init__(self) -> None:
        self._kinds: dict[SchedulingKey, _Kind] = {}
        self._kind_of: dict[int, _Kind] = {}
        self._by_label: dict[str, dict[str, set[_Kind]]] = {}
        self._own = SelectorCounts()
        self._reported = self._selected = EVERY_LABEL
        self._sources = self._own.selected(), self._reported  # What `_selected` was made from.
        self._doubtful: set[_Kind] = set()
        self._outdated: set[int] = set()

    def __len__(self) -> int:
        return len(self._kind_of)

    @staticmethod
    def concern(key: SchedulingKey) -> bool:
        """Say whether jobs of this key must be added. The others cost nothing."""
        return any((rules := decode_shape(shape).rules).labels or selectors_of(rules) for shape in key.shapes)

    def report(self, selected: SelectedLabels) -> None:
        """Take the fleet's word on what its residents, plugins and admission look at."""
        self._reported = selected

    def add(self, job_id: int, key: SchedulingKey) -> None:
        if job_id in self._kind_of:
            self.remove([job_id])
        kind = self._kinds.get(key)
        if kind is None:
            pods = [decode_shape(shape).rules for shape in key.shapes]
            labels = tuple({label for rules in pods for label in rules.labels})
            kind = self._kinds[key] = _Kind(key, labels, [each for rules in pods for each in selectors_of(rules)])
            self._own.add(kind.selectors, 1)
            for name, value in labels:
                self._by_label.setdefault(name, {}).setdefault(value, set()).add(kind)
        kind.job_ids.add(job_id)
        self._kind_of[job_id] = kind

    def remove(self, job_ids: Iterable[int]) -> None:
        for job_id in job_ids:
            if (kind := self._kind_of.pop(job_id, None)) is not None:
                self._outdated.discard(job_id)
                kind.job_ids.remove(job_id)
                if not kind.job_ids:
                    self._forget(kind)

    def key_of(self, job_id: int) -> SchedulingKey:
        """Return the key of a job that has been added. Add all that come together first."""
        kind = self._kind_of[job_id]
        self._follow_sources()
        if kind.reduced is None:
            kind.reduced = self._reduce(kind.full)
        return kind.reduced

    def changes(self, most: int) -> Iterator[tuple[int, SchedulingKey]]:
        """Yield jobs whose keys have changed, with the new ones. After `most` steps, the rest stay `pending`."""
        self._follow_sources()
        for _ in range(most):
            if self._outdated:
                yield (job_id := self._outdated.pop()), self.key_of(job_id)
            elif self._doubtful:
                kind = self._doubtful.pop()
                before, kind.reduced = kind.reduced, self._reduce(kind.full)
                if kind.reduced != before:
                    self._outdated |= kind.job_ids
            else:
                return

    @property
    def pending(self) -> bool:
        return bool(self._outdated or self._doubtful)

    def _follow_sources(self) -> None:
        own = self._own.selected()
        if own is self._sources[0] and self._reported is self._sources[1]:
            return
        before, self._selected, self._sources = self._selected, own | self._reported, (own, self._reported)
        names = before.keys ^ self._selected.keys if before.everything == self._selected.everything else self._by_label
        affected = [kinds for name in names for kinds in self._by_label.get(name, {}).values()]
        for name, value in before.pairs ^ self._selected.pairs:
            affected.append(self._by_label.get(name, {}).get(value, set()))
        self._doubtful.update(kind for kinds in affected for kind in kinds if kind.reduced is not None)

    def _reduce(self, key: SchedulingKey) -> SchedulingKey:
        places: dict[bytes, int] = {}
        moved = []
        for encoded in key.shapes:
            reduced = self._selected.reduce(shape := decode_shape(encoded))
            moved.append(places.setdefault(encoded if reduced is shape else reduced.encode(), len(places)))
        if (shapes := tuple(places)) == key.shapes:
            return key
        return key._replace(shapes=shapes, shape_indexes=tuple(moved[index] for index in key.shape_indexes))

    def _forget(self, kind: _Kind) -> None:
        del self._kinds[kind.full]
        self._doubtful.discard(kind)
        self._own.add(kind.selectors, -1)
        for name, value in kind.labels:
            values = self._by_label[name]
            values[value].remove(kind)
            if not values[value]:
                del values[value]
                if not values:
                    del self._by_label[name]
