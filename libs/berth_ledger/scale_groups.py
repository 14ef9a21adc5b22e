"""Autoscaling's part of the ledger: rules set at run time, and each group's history and latest advice."""

from collections.abc import Mapping
from typing import NamedTuple

from berth_ledger import leases
from berth_ledger.db.database import Transaction

DELETED = ""  # In place of a rule, to switch off the configuration's.


class GroupRow(NamedTuple):
    """All but `changed_by` are JSON."""

    rule: str | None = None  # None leaves the configuration's in force.
    changed_by: str | None = None
    history: str | None = None
    report: str | None = None


class Progress(NamedTuple):
    read_history: str | None  # What the new one was worked out from.
    history: str | None
    report: str


def load(transaction: Transaction) -> dict[str, GroupRow]:
    rows = transaction.query("SELECT name, rule, changed_by, history, report FROM scale_groups")
    return {name: GroupRow(*rest) for name, *rest in rows}


def set_rule(transaction: Transaction, name: str, rule: str | None, by: str | None) -> None:
    sql = """INSERT INTO scale_groups (name, rule, changed_by) VALUES (?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET rule = excluded.rule, changed_by = excluded.changed_by"""
    transaction.execute(sql, name, rule, by)


def record(transaction: Transaction, pool: str, fence: int, progress: Mapping[str, Progress]) -> bool:
    """Store all or nothing. Histories are compared too, since a rule can move a group to another pool's owner."""
    stored = load(transaction)
    if not leases.is_current(transaction, "pool", pool, fence) or any(
        stored.get(name, GroupRow()).history != each.read_history for name, each in progress.items()
    ):
        return False
    sql = """INSERT INTO scale_groups (name, history, report) VALUES (?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET history = excluded.history, report = excluded.report"""
    for name, each in progress.items():
        transaction.execute(sql, name, each.history, each.report)
    return True
