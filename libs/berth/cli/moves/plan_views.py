"""Prints plans of moves, and their progress."""

from collections.abc import Iterable

from berth import MovePlan, MoveState, PlannedMove, PlanState
from berth.cli.moves.plan_graphs import as_dot, as_mermaid
from berth.cli.output import harmless, print_json, print_table

_MOST_FIXED = 20


def print_plan(plan: MovePlan, output: str) -> None:
    if output == "json":
        print_json(plan)
    elif output == "table":
        _print_tables(plan)
    else:
        print("\n".join(as_dot(plan) if output == "dot" else as_mermaid(plan)))


def print_plans(plans: Iterable[MovePlan]) -> None:
    print_table(
        ("ID", "CLUSTER", "STATE", "MOVES", "USER", "CREATED", "PURPOSE"),
        (
            (
                *(plan.id, plan.cluster, plan.state, f"{plan.done_count}/{plan.move_count}"),
                *(plan.user, plan.create_time, plan.purpose),
            )
            for plan in plans
        ),
    )


def status_line(plan: MovePlan) -> str:
    line = f"plan {plan.id} is {plan.state}, with {plan.done_count:,} of {plan.move_count:,} moves done"
    return harmless(f"{line}: {plan.message}" if plan.message else line)


def follow(versions: Iterable[MovePlan], output: str) -> MovePlan:
    """Print what changes in a plan, and return its last version."""
    seen: set[PlannedMove] = set()
    standing = None
    for plan in versions:
        if output == "json":
            print_json(plan, one_line=True)
            continue
        for move in plan.moves:
            if move not in seen and (move.state is not MoveState.WAITING or move.message):
                line = f"{move.subject}: {move.source} -> {move.target}: {move.state}"
                print(harmless(f"{line} ({move.message})" if move.message else line), flush=True)
        seen = set(plan.moves)
        if standing != (standing := (plan.state, plan.message)):
            print(status_line(plan), flush=True)
    return plan


def _print_tables(plan: MovePlan) -> None:
    if plan.id is None:
        print(harmless(f"Nothing would be gained, so no plan was stored: {plan.gain}"))
    else:
        limits = f"{plan.max_per_batch:,} moves at once"
        if plan.max_per_workload:
            limits += f", {plan.max_per_workload:,} of one workload"
        facts = {
            "Plan:": plan.id,
            "Cluster:": plan.cluster,
            "Purpose:": plan.purpose,
            "Gain:": plan.gain,
            "State:": f"{plan.state}{' (a stream)' if plan.stream else ''}",
            "Reason:": plan.message,
            "Limits:": limits,
            "Trace:": plan.trace_url or plan.trace_id,
        }
        print_table(None, (fact for fact in facts.items() if fact[1]))
        print()
        print_table(
            ("BATCH", "RING", "SUBJECT", "WORKLOAD", "FROM", "TO", "STATE", "NOTE"),
            (
                (move.batch, move.ring, move.subject, move.workload, move.source, move.target, move.state, move.message)
                for move in plan.moves
            ),
        )
    if plan.fixed:
        print()
        shown = plan.fixed[:_MOST_FIXED]
        print_table(("FIXED", "NODE", "WHY"), ((each.subject, each.node, each.reason) for each in shown))
        if plan.fixed_count > len(shown):
            print(f'and {plan.fixed_count - len(shown):,} more. "-o json" lists up to 1,000.')
    if plan.state is PlanState.PROPOSED:
        print(f'\nNothing has moved. "berth moves apply {plan.id}" carries it out.')
