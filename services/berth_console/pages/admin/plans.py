"""Reviewing, applying and watching plans of moves."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from berth_api.v1 import moves_pb2 as pb
from berth_console import graphs
from berth_console.pages.admin.forms import PAGE_SIZE, Field, Form, Typed, change, query_of
from berth_console.routing import Done, page
from berth_console.visit import Visit
from berth_core.error_text import counted

_MOVES_SHOWN = 60  # With their two nodes each, they always fit in a drawing.
_TONES = {"proposed": "waiting", "stopping": "warn", "halted": "failed"}
_TONES |= {"moving": "running", "done": "succeeded", "skipped": "cancelled"}
_VERBS = {"proposed": ("apply", "cancel"), "running": ("pause", "cancel"), "paused": ("resume", "cancel")}
_EFFECTS = {
    "apply": "Each job or pod that moves is stopped, and starts again on another node. Nodes to drain are cordoned.",
    "pause": "No further move starts. Those under way go on.",
    "resume": "The moves that wait may start again.",
    "cancel": "It ends once the moves under way have ended. Moves that were made stay made.",
}


@page("/admin/plans", "admin/plans.html")
async def plans(visit: Visit) -> Mapping[str, Any]:
    found = await visit.api.call(pb.ListPlansRequest(page_size=PAGE_SIZE, page_token=query_of(visit)["page"]))
    return {"plans": found.plans, "following": found.next_page_token, "state_of": _state}


@page(r"/admin/plans/{id:\d+}", "admin/plan.html")
async def plan(visit: Visit) -> Mapping[str, Any]:
    skipped = query_of(visit).count("page")
    found = (await visit.api.call(pb.GetPlanRequest(id=visit.request.match_info["id"], skip_moves=skipped))).plan
    moves = found.moves[:_MOVES_SHOWN]
    return {
        "plan": found,
        "moves": moves,
        "skipped": skipped,
        "graph": _graph(found.cluster, moves),
        "verbs": _VERBS.get(_state(found)[1], ()),
        "following": skipped + len(moves) if skipped + len(moves) < found.move_count else "",
        "state_of": _state,
    }


@change(r"/admin/plans/{id:\d+}/{verb:apply|pause|resume|cancel}")
async def control(visit: Visit, query: Typed) -> Form:
    verb = visit.request.match_info["verb"]
    found = (await visit.api.call(pb.GetPlanRequest(id=visit.request.match_info["id"]))).plan
    home = f"/admin/plans/{found.id}"

    async def run(typed: Typed) -> Done:
        options = {"stream": bool(typed["stream"])} if verb == "apply" else {}
        request = getattr(pb, f"{verb.title()}PlanRequest")(id=found.id, reason=typed["reason"], **options)
        await visit.api.call(request)
        return Done(home)

    left = counted(found.move_count - found.done_count, "move")
    explanation = f'The plan has {left} to make in the cluster "{found.cluster}". {_EFFECTS[verb]}'
    stream = Field("stream", "As a stream", "Start each move as soon as it may, not batch by batch.", "checkbox")
    heading, button = f"{verb.title()} plan {found.id}: {found.purpose}", f"{verb.title()} the plan"
    return Form(heading, explanation, button, home, run, [stream] * (verb == "apply"), verb in ("apply", "cancel"))


def _state(item: pb.MovePlan | pb.PlannedMove) -> tuple[str, str]:
    """Return its colour's class and its name."""
    name = pb.PlanState.Name(item.state) if isinstance(item, pb.MovePlan) else pb.MoveState.Name(item.state)
    word = name.rpartition("_")[2].lower()
    return _TONES.get(word, word), word


def _graph(cluster: str, moves: Sequence[pb.PlannedMove]) -> graphs.Graph:
    """Each move is a box between the node that it leaves and the one that it goes to."""
    nodes: dict[str, graphs.Node] = {}
    edges = []
    for number, move in enumerate(moves):
        for name in (move.source, move.target):
            link = f"/fleet/{quote(cluster, safe='')}/{quote(name, safe='')}"
            nodes[f"node {name}"] = graphs.Node(f"node {name}", name, link=link, note="node")
        (tone, state), key = _state(move), f"move {number}"
        label, link = (f"job {move.subject}", f"/jobs/{move.subject}") if move.subject.isdigit() else (move.subject, "")
        note = f"{state}, batch {move.batch}" + f", ring {move.ring}" * bool(move.ring)
        nodes[key] = graphs.Node(key, label, tone, link, note)
        edges += [(f"node {move.source}", key), (key, f"node {move.target}")]
    return graphs.lay_out(list(nodes.values()), edges)
