"""Turns the client's arguments about plans of moves into messages, and the answers into results.

The clients import this only when it is needed, so that other calls do not load its messages.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from berth._errors import InvalidRequestError, SubmitUnknownError
from berth._messages import as_list, build, wrong_type
from berth._requests import given_or_new
from berth._results import by_number, read_time
from berth._types import FixedWork, Id, MovePlan, MoveState, PlannedMove, PlanState
from berth_api.v1 import moves_pb2 as pb

_PLAN_STATES = by_number(PlanState, pb.PlanState.items(), "PLAN_STATE_")
_MOVE_STATES = by_number(MoveState, pb.MoveState.items(), "MOVE_STATE_")


def create(
    drain: Iterable[str],
    make_room: Id,
    consolidate: bool,
    moves: Iterable[tuple[Id, str, str]],
    cluster: str,
    force: bool,
    max_per_batch: int | None,
    max_per_workload: int | None,
    request_id: Id | None,
    reason: str,
) -> pb.CreatePlanRequest:
    for name, limit in (("batch", max_per_batch), ("workload", max_per_workload)):
        if isinstance(limit, int) and not 0 < limit < 2**31:  # On the wire, 0 means the default.
            message = f"the limit per {name} is {limit}, and must be from 1 to {2**31 - 1:,}"
            raise InvalidRequestError(message, "INVALID_ARGUMENT")
    return build(
        pb.CreatePlanRequest,
        cluster=cluster,
        drain=as_list(drain, "drain"),
        make_room=make_room,
        consolidate=consolidate,
        moves=_requested(moves),
        force=force,
        max_per_batch=max_per_batch or 0,
        max_per_workload=max_per_workload or 0,
        request_id=given_or_new(request_id),
        reason=reason,
    )


def join(
    plan_id: Id, moves: Iterable[tuple[Id, str, str]], force: bool, request_id: Id | None, reason: str
) -> pb.JoinPlanRequest:
    return build(
        pb.JoinPlanRequest,
        id=plan_id,
        moves=_requested(moves),
        force=force,
        request_id=given_or_new(request_id),
        reason=reason,
    )


def request_for(method: str, **fields: object) -> Any:
    return build(getattr(pb, f"{method}Request"), **fields)


@contextmanager
def naming_the_doubt() -> Iterator[None]:
    """The transport's words for an unanswered write are about jobs."""
    try:
        yield
    except SubmitUnknownError as error:
        cause = str(error).rpartition("\n")[0]
        message = (
            f"{cause}\nThe moves may or may not have been stored. "
            f"Repeat with the request id {error.request_id}, and none can be stored twice."
        )
        raise SubmitUnknownError(message, error.reason, error.request_id) from None


def plan(message: pb.MovePlan) -> MovePlan:
    return MovePlan(
        id=message.id or None,
        cluster=message.cluster,
        purpose=message.purpose,
        gain=message.gain,
        state=_PLAN_STATES.get(message.state, PlanState.UNKNOWN) if message.id else None,
        message=message.message,
        stream=message.stream,
        move_count=message.move_count,
        done_count=message.done_count,
        max_per_batch=message.max_per_batch,
        max_per_workload=message.max_per_workload or None,
        user=message.user,
        create_time=read_time(message.create_time),
        finish_time=read_time(message.finish_time),
        trace_id=message.trace_id or None,
        trace_url=message.trace_url or None,
        fixed_count=message.fixed_count,
        moves=tuple(map(_move, message.moves)),
        fixed=tuple(FixedWork(subject=each.subject, node=each.node, reason=each.reason) for each in message.fixed),
    )


def _move(message: pb.PlannedMove) -> PlannedMove:
    return PlannedMove(
        subject=message.subject,
        workload=message.workload,
        source=message.source,
        target=message.target,
        batch=message.batch,
        ring=message.ring or None,
        state=_MOVE_STATES.get(message.state, MoveState.UNKNOWN),
        message=message.message,
    )


def _requested(moves: Iterable[tuple[Id, str, str]]) -> list[pb.RequestedMove]:
    requested = []
    for at, move in enumerate(moves):
        if isinstance(move, str) or len(parts := as_list(move, f"moves[{at}]")) != 3:
            raise wrong_type(f"moves[{at}]", "three values: a subject, a source and a target", move)
        subject, source, target = parts
        requested.append(build(pb.RequestedMove, f"moves[{at}].", subject=subject, source=source, target=target))
    return requested
