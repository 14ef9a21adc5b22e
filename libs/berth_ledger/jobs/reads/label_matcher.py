"""Tests many jobs against one selector, each at a cost that follows its own labels and not the selector's length."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

from berth_core.model import Requirement, Selector
from berth_core.syntax.selectors import requirement_matches


class _KeyRule:
    """All that a selector asks of one key."""

    def __init__(self, terms: Sequence[Requirement]) -> None:
        allowed = [set(term.values) for term in terms if term.operator == "In"]
        self._allowed = set.intersection(*allowed) if allowed else None
        self._barred = {value for term in terms if term.operator == "NotIn" for value in term.values}
        self._rest = [term for term in terms if term.operator == "DoesNotExist"]
        for operator, tightest in (("Gt", max), ("Lt", min)):
            if bounds := [term for term in terms if term.operator == operator]:
                self._rest.append(tightest(bounds, key=lambda term: int(term.values[0])))

    def allows(self, value: str) -> bool:
        return (
            (self._allowed is None or value in self._allowed)
            and value not in self._barred
            and all(requirement_matches(term, value) for term in self._rest)
        )

    def allows_any(self, values: Set[str | None]) -> bool:
        tried = values if self._allowed is None else values & self._allowed
        return any(value is not None and self.allows(value) for value in tried)


class LabelMatcher:
    def __init__(self, selector: Selector) -> None:
        self._terms: defaultdict[str, list[Requirement]] = defaultdict(list)
        for term in selector:
            self._terms[term.key].append(term)
        self._needed = {term.key for term in selector if not requirement_matches(term, None)}
        self._rules: dict[str, _KeyRule] = {}  # Made for the keys that some job has.

    def matches(self, labels: Iterable[tuple[str, str]]) -> bool:
        needed = 0
        for key, value in labels:
            if key in self._terms:
                if not self._rule(key).allows(value):
                    return False
                needed += key in self._needed
        return needed == len(self._needed)

    def may_match(self, values: Mapping[str, Set[str | None]]) -> bool:
        """False if no job can match, of some that have these values for each key. None stands for its absence."""
        return self._needed <= values.keys() and all(
            (None in some and key not in self._needed) or self._rule(key).allows_any(some)
            for key, some in values.items()
            if key in self._terms
        )

    def _rule(self, key: str) -> _KeyRule:
        if key not in self._rules:
            self._rules[key] = _KeyRule(self._terms[key])
        return self._rules[key]
