"""Which labels of a job can bear on where it goes. The others need not set it apart from other jobs."""

from collections.abc import Iterable

from msgspec.structs import replace

from berth_core.model import Labels, Rules, Selector, Shape, Value
from berth_core.syntax.edge_labels import PREFIX

# Past these, more labels count than need to, so that the set stays small and seldom changes.
_MOST_VALUES, _MOST_ENTRIES = 64, 1024


class SelectedLabels(Value, frozen=True):
    keys: frozenset[str] = frozenset()  # With any value.
    pairs: frozenset[tuple[str, str]] = frozenset()
    everything: bool = False

    def __or__(self, other: "SelectedLabels") -> "SelectedLabels":
        if self.everything or other.everything:
            return EVERY_LABEL
        if NO_LABEL in (self, other):
            return other if self == NO_LABEL else self
        return SelectedLabels(self.keys | other.keys, self.pairs | other.pairs)

    def among(self, labels: Labels) -> Labels:
        """Built-in plugins read the labels on location and battery, so those always count."""
        if self.everything:
            return labels
        return tuple(
            each for each in labels if each[0] in self.keys or each in self.pairs or each[0].startswith(PREFIX)
        )

    def reduce(self, shape: Shape) -> Shape:
        """Return the shape without the other labels. Each selector says the same of both."""
        labels = self.among(shape.rules.labels)
        return shape if labels == shape.rules.labels else replace(shape, rules=replace(shape.rules, labels=labels))


NO_LABEL, EVERY_LABEL = SelectedLabels(), SelectedLabels(everything=True)


def selectors_of(rules: Rules) -> list[Selector]:
    """Return a job's selectors of pods."""
    terms = *rules.pod_affinity, *rules.pod_anti_affinity, *rules.preferred_pods
    return [*filter(None, (each.selector for each in terms)), *filter(None, (each.selector for each in rules.spread))]


class SelectorCounts:
    """Follows what some selectors name, as they come and go."""

    def __init__(self) -> None:
        self._uses: dict[str, dict[str | None, int]] = {}  # By key and value. None stands for any value.
        self._selected = NO_LABEL
        self._changed = False

    def add(self, selectors: Iterable[Selector], sign: int) -> None:
        for selector in selectors:
            for requirement in selector:
                uses = self._uses.setdefault(requirement.key, {})
                for value in requirement.values if requirement.operator in ("In", "NotIn") else (None,):
                    before = uses.pop(value, 0)
                    if before + sign:
                        uses[value] = before + sign
                    self._changed |= not (before and before + sign)
                if not uses:
                    del self._uses[requirement.key]

    def selected(self) -> SelectedLabels:
        """The answer stays the same object for as long as it is equal."""
        if self._changed:
            self._changed = False
            if (selected := self._work_out()) != self._selected:
                self._selected = selected
        return self._selected

    def _work_out(self) -> SelectedLabels:
        if len(self._uses) > _MOST_ENTRIES:
            return EVERY_LABEL
        keys: set[str] = set()
        pairs: set[tuple[str, str]] = set()
        for key, uses in self._uses.items():
            if None in uses or len(uses) > _MOST_VALUES or len(pairs) > _MOST_ENTRIES:
                keys.add(key)
            else:
                pairs.update((key, value) for value in uses if value is not None)
        return SelectedLabels(frozenset(keys), frozenset(pairs))
