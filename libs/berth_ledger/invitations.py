"""Clusters that dial out: their invitations, their certificates, and the gateways at which their lanes end."""

import json
from typing import NamedTuple

from berth_ledger.db.database import Transaction


class Invited(NamedTuple):
    cluster: str
    labels: dict[str, str]
    pool: str
    revoked_at: float | None
    # In PEM form, each followed by its issuer's, oldest first. There are two from a renewal until the new one is used.
    certificates: tuple[bytes, ...]
    gateways: dict[int, str]  # By lane.


def served(transaction: Transaction) -> list[Invited]:
    """Return the invited clusters. A revoked one is left out once it has no open run."""
    certificates: dict[str, list[bytes]] = {}
    for cluster, chain in transaction.query("SELECT cluster, chain FROM cluster_certificates ORDER BY issued_at"):
        certificates.setdefault(cluster, []).append(bytes(chain))
    gateways: dict[str, dict[int, str]] = {}
    for cluster, lane, gateway in transaction.query("SELECT cluster, lane, gateway FROM lanes WHERE gateway != ''"):
        gateways.setdefault(cluster, {})[lane] = gateway
    rows = transaction.query(
        """SELECT cluster, labels, pool, revoked_at FROM invitations WHERE revoked_at IS NULL
        OR EXISTS (SELECT 1 FROM runs WHERE runs.cluster = invitations.cluster AND ended_at IS NULL) ORDER BY cluster"""
    )
    return [
        Invited(name, json.loads(labels), pool, revoked_at, tuple(certificates.get(name, ())), gateways.get(name, {}))
        for name, labels, pool, revoked_at in rows
    ]
