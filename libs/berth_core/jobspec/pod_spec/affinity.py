"""Reads node affinity, and writes it for the other ways to say the same thing."""

from collections.abc import Sequence
from typing import get_args

from berth_core.errors import InputError
from berth_core.jobspec import known_fields as known
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import FieldError, Fields, choice, entries, integer, mapping, text, texts
from berth_core.model import NodeTerm, Operator, Requirement, Selector
from berth_core.syntax.selectors import make_requirement

_OPERATORS: tuple[Operator, ...] = get_args(Operator)
_NAME_OPERATORS: tuple[Operator, ...] = ("In", "NotIn")
_NAME_FIELD = "metadata.name"
_PATH = "spec.affinity.nodeAffinity"


def read_affinity(value: object, review: Review) -> tuple[tuple[NodeTerm, ...] | None, tuple[NodeTerm, ...]]:
    """Return the required and the preferred node terms of `spec.affinity`."""
    if value is None:
        return None, ()
    affinity = mapping(value, "spec.affinity")
    review.check_keys(affinity, known.AFFINITY, "spec.affinity")
    node_affinity = mapping(affinity.get("nodeAffinity"), _PATH)
    review.check_keys(node_affinity, known.NODE_AFFINITY, _PATH)
    return (
        _read_required(node_affinity.get(known.REQUIRED), f"{_PATH}.{known.REQUIRED}", review),
        _read_preferred(node_affinity.get(known.PREFERRED), f"{_PATH}.{known.PREFERRED}", review),
    )


def affinity_for_selector(selector: Selector) -> Fields:
    """Return a `spec.affinity` that requires the selector, which must not be empty."""
    expressions = list(map(_written, selector))
    return {"nodeAffinity": {known.REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": expressions}]}}}


def pinned_to_node(affinity: Fields | None, node: str) -> Fields:
    """Return a copy of a valid `spec.affinity` whose every required term also names the node."""
    return narrowed_to(affinity, [NodeTerm(names=(Requirement(_NAME_FIELD, "In", (node,)),))])


def narrowed_to(affinity: Fields | None, choices: Sequence[NodeTerm]) -> Fields:
    """Return a copy of a valid `spec.affinity` that also requires one of these terms."""
    affinity = affinity or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    required = node_affinity.get(known.REQUIRED) or {}
    terms = [
        term
        | {
            key: [*(term.get(key) or ()), *map(_written, more)]
            for key, more in (("matchExpressions", choice.labels), ("matchFields", choice.names))
            if more
        }
        for term in required.get("nodeSelectorTerms") or [{}]
        for choice in choices
    ]
    return affinity | {"nodeAffinity": node_affinity | {known.REQUIRED: required | {"nodeSelectorTerms": terms}}}


def _read_required(value: object, path: str, review: Review) -> tuple[NodeTerm, ...] | None:
    if value is None:
        return None
    required = mapping(value, path)
    review.check_keys(required, known.NODE_SELECTOR, path)
    path += ".nodeSelectorTerms"
    terms = tuple(_read_term(term, at, 0, review) for at, term in entries(required.get("nodeSelectorTerms"), path))
    if not terms or NodeTerm() in terms:
        raise FieldError(path, "an empty term or list of terms matches no node; fill it in, or remove it")
    return terms


def _read_preferred(value: object, path: str, review: Review) -> tuple[NodeTerm, ...]:
    terms = []
    for at, term in entries(value, path):
        review.check_keys(term, known.PREFERRED_TERM, at)
        weight = integer(term.get("weight"), f"{at}.weight", 1, 100)
        terms.append(_read_term(term.get("preference"), f"{at}.preference", weight, review))
    return tuple(terms)


def _read_term(value: object, path: str, weight: int, review: Review) -> NodeTerm:
    term = mapping(value, path)
    review.check_keys(term, known.TERM, path)
    expressions = entries(term.get("matchExpressions"), f"{path}.matchExpressions")
    fields = entries(term.get("matchFields"), f"{path}.matchFields")
    return NodeTerm(
        tuple([read_expression(expression, at, review) for at, expression in expressions]),
        tuple([_read_field(field, at, review) for at, field in fields]),
        weight,
    )


def read_expression(
    expression: Fields, path: str, review: Review, operators: tuple[Operator, ...] = _OPERATORS
) -> Requirement:
    review.check_keys(expression, known.REQUIREMENT, path)
    key = text(expression.get("key"), f"{path}.key")
    operator = choice(expression.get("operator"), f"{path}.operator", operators)
    values = texts(expression.get("values"), f"{path}.values")
    try:
        return make_requirement(key, operator, values)
    except InputError as error:
        raise FieldError(path, str(error)) from None


def _read_field(field: Fields, path: str, review: Review) -> Requirement:
    review.check_keys(field, known.REQUIREMENT, path)
    choice(field.get("key"), f"{path}.key", (_NAME_FIELD,))
    operator = choice(field.get("operator"), f"{path}.operator", _NAME_OPERATORS)
    values = texts(field.get("values"), f"{path}.values")
    if len(values) != 1:
        raise FieldError(f"{path}.values", "matchFields takes exactly one value; write a term for each node")
    return Requirement(_NAME_FIELD, operator, tuple(values))


def _written(requirement: Requirement) -> Fields:
    values = {"values": list(requirement.values)} if requirement.values else {}
    return {"key": requirement.key, "operator": requirement.operator, **values}
