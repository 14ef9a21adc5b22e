"""Draws a plan as a graph of nodes and moves. Names appear only inside quoted labels, never as identifiers."""

from collections.abc import Iterator

from berth import MovePlan, PlannedMove
from berth.cli.output import dot_text, mermaid_text

# By batch, in turn. People with any common colour blindness can tell them apart, and the labels name the batch too.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MOST_FIXED = 20


def as_dot(plan: MovePlan) -> Iterator[str]:
    ids = _node_ids(plan)
    yield "digraph plan {"
    yield "  rankdir=LR; labelloc=t; labeljust=l; node [shape=box];"
    yield '  label="' + "".join(dot_text(line) + r"\l" for line in _caption(plan)) + '";'
    for node, node_id in ids.items():
        yield f'  {node_id} [label="{dot_text(node)}"];'
    for ring, nodes in _rings(plan).items():
        yield f'  subgraph cluster_{ring} {{ label="ring {ring}"; style=dashed; {"; ".join(ids[n] for n in nodes)}; }}'
    for move in plan.moves:
        label, colour = r"\n".join(map(dot_text, _label(move))), _colour(move)
        look = f'color="{colour}", fontcolor="{colour}", penwidth={3 if move.ring else 1}'
        yield f'  {ids[move.source]} -> {ids[move.target]} [label="{label}", {look}];'
    yield "}"


def as_mermaid(plan: MovePlan) -> Iterator[str]:
    ids = _node_ids(plan)
    yield "flowchart LR"
    yield f'  caption["{"<br>".join(map(mermaid_text, _caption(plan)))}"]'
    for node, node_id in ids.items():
        yield f'  {node_id}["{mermaid_text(node)}"]'
    for ring, nodes in _rings(plan).items():
        yield f'  subgraph ring{ring}["ring {ring}"]'
        yield from (f"    {ids[node]}" for node in nodes)
        yield "  end"
    for move in plan.moves:
        label = "<br>".join(map(mermaid_text, _label(move)))
        yield f'  {ids[move.source]} {"==>" if move.ring else "-->"}|"{label}"| {ids[move.target]}'
    for index, move in enumerate(plan.moves):
        yield f"  linkStyle {index} stroke:{_colour(move)}"


def _caption(plan: MovePlan) -> Iterator[str]:
    yield f"{f'Plan {plan.id}' if plan.id else 'No plan'} in cluster {plan.cluster}: {plan.purpose}"
    yield f"{'Gain' if plan.id else 'Nothing would be gained'}: {plan.gain}"
    for each in plan.fixed[:_MOST_FIXED]:
        yield f"Fixed: {each.subject} on {each.node} ({each.reason})"
    if plan.fixed_count > _MOST_FIXED:
        yield f"Fixed: {plan.fixed_count - _MOST_FIXED:,} more"


def _node_ids(plan: MovePlan) -> dict[str, str]:
    nodes = dict.fromkeys(node for move in plan.moves for node in (move.source, move.target))
    return {node: f"n{index}" for index, node in enumerate(nodes)}


def _rings(plan: MovePlan) -> dict[int, list[str]]:
    """A box is drawn around each ring's nodes. One that a later ring of a stream shares stays in the first box."""
    ring_of: dict[str, int] = {}
    for move in plan.moves:
        if move.ring:
            ring_of.setdefault(move.source, move.ring)
    rings: dict[int, list[str]] = {}
    for node, ring in ring_of.items():
        rings.setdefault(ring, []).append(node)
    return rings


def _label(move: PlannedMove) -> tuple[str, str]:
    subject = f"job {move.subject}" if move.subject.isdigit() else move.subject
    return subject, f"batch {move.batch}" + (f", ring {move.ring}" if move.ring else "")


def _colour(move: PlannedMove) -> str:
    return _COLOURS[(move.batch - 1) % len(_COLOURS)]
