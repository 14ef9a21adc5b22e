"""The values of sweeps over grids. They are stored once, in pieces, and a member's follow from its index."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from berth_core.jobspec.grids.values import Values, pieces_for, values_at
from berth_core.model import Grid, GroupPolicy
from berth_ledger.db.database import Transaction


def store(transaction: Transaction, policies: Mapping[int, GroupPolicy]) -> dict[int, GroupPolicy]:
    """Return the policies without their values."""
    grids = {group_id: policy.grid for group_id, policy in policies.items() if policy.grid}
    if grids:
        rows = [(group_id, *piece) for group_id, grid in grids.items() for piece in enumerate(grid.pieces)]
        transaction.insert("grid_pieces", ("group_id", "number", "cells"), rows)
    return {**policies, **{key: replace(policies[key], grid=Grid(grid.axes)) for key, grid in grids.items()}}


def load(transaction: Transaction, group_id: int, grid: Grid, indexes: Collection[int]) -> dict[int, Values]:
    """Return members' values, by index."""
    sql = "SELECT number, cells FROM grid_pieces WHERE group_id = ? AND number IN ?"
    pieces: dict[int, bytes] = dict(transaction.query(sql, group_id, list(pieces_for(grid.axes, indexes))))
    return values_at(grid.axes, pieces, indexes) if pieces else {}  # Retention may just have removed them.


def remove(transaction: Transaction, group_id: int) -> None:
    transaction.execute("DELETE FROM grid_pieces WHERE group_id = ?", group_id)
