"""Reads the rules between pods: affinity, anti-affinity and topology spread.

The selectors returned have the pod's own values for matchLabelKeys merged in. The Pod itself is left unmerged, because
an API server does the same merge when it creates the pod, and refuses one that has had it done already.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from berth_core.jobspec import known_fields as known
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import FieldError, Fields, choice, entries, integer, mapping, parsed, text, texts
from berth_core.jobspec.labels import read_labels
from berth_core.jobspec.pod_spec.affinity import read_expression
from berth_core.model import Labels, Operator, PodTerm, Requirement, Selector, Spread
from berth_core.syntax.labels import check_dns_label, check_label_key, check_label_value
from berth_core.syntax.selectors import in_order

_OPERATORS: tuple[Operator, ...] = ("In", "NotIn", "Exists", "DoesNotExist")
_MAX_INT32 = 2**31 - 1


class PodRules(NamedTuple):
    affinity: tuple[PodTerm, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    preferred: tuple[PodTerm, ...] = ()
    spread: tuple[Spread, ...] = ()


_NO_RULES = PodRules()


def read_pod_rules(spec: Fields, labels: Labels, review: Review) -> PodRules:
    """The keys of `spec.affinity` must have been checked."""
    affinity, constraints = spec.get("affinity"), spec.get("topologySpreadConstraints")
    if not affinity and constraints is None:
        return _NO_RULES
    own = dict(labels)
    together, drawn = _read_section(affinity or {}, "podAffinity", 1, own, review)
    apart, repelled = _read_section(affinity or {}, "podAntiAffinity", -1, own, review)
    return PodRules(together, apart, drawn + repelled, _read_spreads(constraints, own, review))


def _read_section(
    affinity: Fields, key: str, sign: int, labels: Mapping[str, str], review: Review
) -> tuple[tuple[PodTerm, ...], tuple[PodTerm, ...]]:
    """Return the required and the preferred terms."""
    if affinity.get(key) is None:
        return (), ()
    path = f"spec.affinity.{key}"
    section = mapping(affinity[key], path)
    review.check_keys(section, known.POD_AFFINITY, path)
    required = [
        _read_term(term, at, 0, labels, review)
        for at, term in entries(section.get(known.REQUIRED), f"{path}.{known.REQUIRED}")
    ]
    preferred = []
    for at, weighted in entries(section.get(known.PREFERRED), f"{path}.{known.PREFERRED}"):
        review.check_keys(weighted, known.WEIGHTED_POD_TERM, at)
        weight = sign * integer(weighted.get("weight"), f"{at}.weight", 1, 100)
        preferred.append(_read_term(weighted.get("podAffinityTerm"), f"{at}.podAffinityTerm", weight, labels, review))
    return tuple(required), tuple(preferred)


def _read_term(value: object, path: str, weight: int, labels: Mapping[str, str], review: Review) -> PodTerm:
    term = mapping(value, path)
    review.check_keys(term, known.POD_TERM, path)
    namespaces = texts(term.get("namespaces"), f"{path}.namespaces")
    for index, namespace in enumerate(namespaces):
        parsed(namespace, f"{path}.namespaces[{index}]", check_dns_label)
    namespace_selector = _read_selector(term.get("namespaceSelector"), f"{path}.namespaceSelector", review)
    return PodTerm(
        parsed(_read_topology_key(term, path), f"{path}.topologyKey", check_label_key),
        _read_pod_selector(term, path, labels, review, term.get("mismatchLabelKeys")),
        tuple(sorted(set(namespaces))),
        None if namespace_selector is None else in_order(namespace_selector),
        weight,
    )


def _read_spreads(value: object, labels: Mapping[str, str], review: Review) -> tuple[Spread, ...]:
    found: dict[tuple[str, bool], Spread] = {}
    for path, constraint in entries(value, "spec.topologySpreadConstraints"):
        spread = _read_spread(constraint, path, labels, review)
        if found.setdefault((spread.topology_key, spread.required), spread) is not spread:
            raise FieldError(path, "an earlier constraint has the same topologyKey and whenUnsatisfiable; remove one")
    return tuple(found.values())


def _read_spread(constraint: Fields, path: str, labels: Mapping[str, str], review: Review) -> Spread:
    review.check_keys(constraint, known.SPREAD, path)
    key = _read_topology_key(constraint, path)
    max_skew = integer(constraint.get("maxSkew"), f"{path}.maxSkew", 1, _MAX_INT32)
    when = choice(constraint.get("whenUnsatisfiable"), f"{path}.whenUnsatisfiable", ("DoNotSchedule", "ScheduleAnyway"))
    min_domains = 1
    if constraint.get("minDomains") is not None:
        min_domains = integer(constraint["minDomains"], f"{path}.minDomains", 1, _MAX_INT32)
        if when != "DoNotSchedule":
            raise FieldError(
                f"{path}.minDomains", 'it needs "whenUnsatisfiable: DoNotSchedule"; set that, or remove it'
            )
    return Spread(
        key,
        max_skew,
        _read_pod_selector(constraint, path, labels, review),
        required=when == "DoNotSchedule",
        min_domains=min_domains,
        honour_affinity=_is_honoured(constraint, "nodeAffinityPolicy", path, default=True),
        honour_taints=_is_honoured(constraint, "nodeTaintsPolicy", path, default=False),
    )


def _is_honoured(constraint: Fields, key: str, path: str, *, default: bool) -> bool:
    policy = constraint.get(key)
    return default if policy is None else choice(policy, f"{path}.{key}", ("Honor", "Ignore")) == "Honor"


def _read_topology_key(rule: Fields, path: str) -> str:
    if key := text(rule.get("topologyKey"), f"{path}.topologyKey"):
        return key
    raise FieldError(f"{path}.topologyKey", "it is missing; name a label of nodes, such as kubernetes.io/hostname")


def _read_pod_selector(
    rule: Fields, path: str, labels: Mapping[str, str], review: Review, mismatch_keys: object = None
) -> Selector | None:
    requirements = _read_selector(rule.get("labelSelector"), f"{path}.labelSelector", review)
    same = _read_keys(rule.get("matchLabelKeys"), f"{path}.matchLabelKeys")
    different = _read_keys(mismatch_keys, f"{path}.mismatchLabelKeys")
    if requirements is None:
        if same or different:
            field = "matchLabelKeys" if same else "mismatchLabelKeys"
            raise FieldError(f"{path}.{field}", 'it needs a labelSelector; add one, or write "labelSelector: {}"')
        review.warnings.append(f"{path} has no labelSelector, so it matches no pod")
        return None
    merges: tuple[tuple[list[str], Operator], ...] = ((same, "In"), (different, "NotIn"))
    for keys, operator in merges:
        requirements += [
            Requirement(key, operator, (parsed(labels[key], path, check_label_value),)) for key in keys if key in labels
        ]
    uses, opposed = Counter(requirement.key for requirement in requirements), set(different)
    for index, key in enumerate(same):
        if key in opposed or uses[key] > 1:
            other = "mismatchLabelKeys" if key in opposed else "the labelSelector"
            raise FieldError(f"{path}.matchLabelKeys[{index}]", f'"{key}" is also in {other}; remove it from one')
    return in_order(requirements)


def _read_keys(value: object, path: str) -> list[str]:
    return [parsed(key, f"{path}[{index}]", check_label_key) for index, key in enumerate(texts(value, path))]


def _read_selector(value: object, path: str, review: Review) -> list[Requirement] | None:
    if value is None:
        return None
    selector = mapping(value, path)
    review.check_keys(selector, known.LABEL_SELECTOR, path)
    labels = read_labels(selector.get("matchLabels"), f"{path}.matchLabels")
    expressions = entries(selector.get("matchExpressions"), f"{path}.matchExpressions")
    return [Requirement(key, "In", (content,)) for key, content in labels] + [
        read_expression(expression, at, review, _OPERATORS) for at, expression in expressions
    ]
