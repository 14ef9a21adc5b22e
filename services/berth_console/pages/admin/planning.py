"""Making a plan of moves, and adding moves to one."""

import asyncio
import uuid

from berth_api.v1 import moves_pb2 as pb
from berth_console.api import RefusalError
from berth_console.pages.admin.forms import Field, FieldError, Form, Typed, change
from berth_console.routing import Done
from berth_console.visit import Visit
from berth_core.errors import InputError
from berth_core.moves.ordering.move_file import read_moves_for_plan

_FORCE = Field("force", "Also move jobs that did not opt in with berth/movable", type="checkbox")
_EXAMPLE = 'YAML or JSON, such as moves: [{pod: "12", workload: web, from: node-a, to: node-b}]'
_MOVES = Field("moves", "Moves", _EXAMPLE, "textarea", required=True, cue="those moves")
_NODES = Field("drain", "Nodes", "With commas between them.", required=True, cue="no node called")
_JOB = Field("job", "Job", "The id of a waiting job.", required=True, cue="^there is no job|needs no room")
_PURPOSES = {
    "drain": ("Plan to empty nodes", [_NODES, _FORCE]),
    "make-room": ("Plan to make room for a job", [_JOB]),
    "consolidate": ("Plan to empty as many nodes as possible", []),
    "given": ("Plan moves of your own", [_MOVES, _FORCE]),
}


@change("/admin/plans/new/{purpose:drain|make-room|consolidate|given}")
async def create(visit: Visit, query: Typed) -> Form:
    purpose = visit.request.match_info["purpose"]

    async def run(typed: Typed) -> Done:
        if purpose == "drain" and not typed.words("drain"):
            raise FieldError("drain", "name at least one node")
        if purpose == "make-room" and not typed["job"]:
            raise FieldError("job", "give the id of a waiting job")
        moves, per_batch = await _moves(typed) if purpose == "given" else ([], None)
        request = pb.CreatePlanRequest(
            cluster=typed["cluster"],
            drain=[node.removeprefix(f"{typed['cluster']}/") for node in typed.words("drain")],
            make_room=typed["job"],
            consolidate=purpose == "consolidate",
            moves=moves,
            force=bool(typed["force"]),
            max_per_batch=typed.count("per_batch") or min(per_batch or 0, 2**31 - 1),
            max_per_workload=typed.count("per_workload"),
            request_id=typed["request_id"],
            reason=typed["reason"],
        )
        made = (await visit.api.call(request)).plan
        if not made.id:
            fixed = "".join(
                f" {'Job' if each.subject.isdigit() else 'Pod'} {each.subject} stays on {each.node}: {each.reason}."
                for each in made.fixed[:3]
            )
            raise RefusalError(409, f"no plan was made, since nothing would be gained: {made.gain.rstrip('.')}.{fixed}")
        return Done(f"/admin/plans/{made.id}")

    names = [cluster.name for cluster in await visit.api.clusters()]
    if purpose == "make-room":
        cluster = Field("cluster", "Cluster", "Without one, that which needs the fewest moves.", choices=["", *names])
    else:
        cluster = Field("cluster", "Cluster", choices=names)
    heading, own = _PURPOSES[purpose]
    fields = [
        *(field._replace(value=query[field.name]) if field.type == "text" else field for field in (cluster, *own)),
        Field("per_batch", "Moves at once", "Default: 4."),
        Field("per_workload", "Moves of one workload at once", "Default: as its disruption budget allows."),
        _request_id(),
    ]
    return Form(heading, "Nothing moves until you apply the plan.", "Make the plan", "/admin/plans", run, fields)


@change(r"/admin/plans/{id:\d+}/join")
async def join(visit: Visit, query: Typed) -> Form:
    plan_id = (await visit.api.call(pb.GetPlanRequest(id=visit.request.match_info["id"]))).plan.id
    home = f"/admin/plans/{plan_id}"

    async def run(typed: Typed) -> Done:
        moves, per_batch = await _moves(typed)
        request = pb.JoinPlanRequest(
            id=plan_id, moves=moves, force=bool(typed["force"]), request_id=typed["request_id"], reason=typed["reason"]
        )
        await visit.api.call(request)
        return Done(home, "Added the moves." + " Their movesPerBatch is not used." * bool(per_batch))

    explanation = "They come under the plan's own limits, and start as soon as they may."
    fields = [_MOVES, _FORCE, _request_id()]
    return Form(f"Add moves to plan {plan_id}", explanation, "Add the moves", home, run, fields, danger=True)


def _request_id() -> Field:
    """With it, a form that is sent twice stores its moves once."""
    return Field("request_id", type="hidden", value=uuid.uuid4().hex)


async def _moves(typed: Typed) -> tuple[list[pb.RequestedMove], int | None]:
    try:
        moves, per_batch = await asyncio.to_thread(read_moves_for_plan, typed["moves"].encode(), "the text")
    except InputError as error:
        raise FieldError("moves", str(error)) from None
    return [pb.RequestedMove(subject=pod, source=source, target=target) for pod, source, target in moves], per_batch
