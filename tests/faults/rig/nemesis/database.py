"""Faults of PostgreSQL."""

import asyncio

from tests.faults.rig.nemesis.turn import Kind


def _lacks_postgres(postgres):
    return "" if postgres else "PostgreSQL"


async def _restart(turn):
    if not turn.is_free("database"):
        return None
    mode = turn.dice.choice(["immediate", "immediate", "fast"])
    with turn.using("database"):
        await asyncio.to_thread(turn.fleet.postgres.restart, mode=mode)
    return f"database, {mode}"


KINDS = {"database-restart": Kind(1, _restart, _lacks_postgres)}
