"""Clusters that dial out: their invitations, their certificates, and the gateways at which their lanes end."""

import json
from typing import Literal, NamedTuple

from berth_api.v1.tunnel_pb2 import LANE_PLACEMENT
from berth_core.errors import AlreadyExistsError, NotFoundError, RefusedError
from berth_ledger.db.database import Transaction
from berth_runtime.rpc.issuing import certificate_digest, certificate_of


class Invited(NamedTuple):
    cluster: str
    labels: dict[str, str]
    pool: str
    revoked_at: float | None
    # In PEM form, each followed by its issuer's, oldest first. There are two from a renewal until the new one is used.
    certificates: tuple[bytes, ...]
    gateways: dict[int, str]  # By lane.


class Invitation(NamedTuple):
    cluster: str
    labels: dict[str, str]
    pool: str
    state: Literal["invited", "expired", "joined", "revoked"]
    expires_at: float  # Of its token, or once it has joined, of its newest certificate.
    has_lapsed: bool
    is_connected: bool


def find(transaction: Transaction, clusters: list[str]) -> dict[str, Invitation]:
    rows = transaction.query(
        """SELECT cluster, labels, pool, expires_at, revoked_at,
        (SELECT chain FROM cluster_certificates AS c WHERE c.cluster = i.cluster ORDER BY issued_at DESC LIMIT 1),
        (SELECT gateway FROM lanes WHERE lanes.cluster = i.cluster AND lane = ?)
        FROM invitations AS i WHERE cluster IN ? ORDER BY cluster""",
        int(LANE_PLACEMENT),
        clusters,
    )
    found = {}
    for name, labels, pool, token_end, revoked_at, chain, gateway in rows:
        end = certificate_of(bytes(chain)).not_valid_after_utc.timestamp() if chain else token_end
        lapsed = end <= transaction.now
        found[name] = Invitation(
            name,
            json.loads(labels),
            pool,
            "revoked" if revoked_at is not None else "joined" if chain else "expired" if lapsed else "invited",
            end,
            lapsed,
            bool(gateway),
        )
    return found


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


def invite(
    transaction: Transaction,
    cluster: str,
    secret_digest: bytes,
    *,
    labels: dict[str, str],
    pool: str,
    by: str,
    seconds: float,
) -> float:
    """Return when the token expires. It takes the place of an unused or revoked one."""
    if transaction.value("SELECT 1 FROM cluster_certificates WHERE cluster = ?", cluster):
        raise AlreadyExistsError(
            "CLUSTER_JOINED",
            f'cluster "{cluster}" has joined already. To let another agent take its place, '
            f'run "berth clusters revoke {cluster}" first. Its runs stay.',
        )
    expires_at = transaction.now + seconds
    transaction.execute("DELETE FROM invitations WHERE cluster = ?", cluster)
    transaction.insert(
        "invitations",
        ("cluster", "labels", "pool", "digest", "invited_by", "expires_at"),
        [(cluster, json.dumps(labels), pool, secret_digest, by, expires_at)],
    )
    transaction.announce("routes")
    return expires_at


def enrol(transaction: Transaction, secret_digest: bytes, cluster: str, chain: bytes) -> bytes:
    """Spend a token on this certificate, and return it. A repeat with the same key gets the first one."""
    rows = transaction.query(
        "SELECT cluster, expires_at, used_at, revoked_at FROM invitations WHERE digest = ?", secret_digest
    )
    if not rows:
        raise RefusedError(
            "JOIN_TOKEN_UNKNOWN",
            "the join token is from another mesh, or a later invitation has replaced it. "
            'Use the latest from "berth clusters invite".',
        )
    ((invited, expires_at, used_at, revoked_at),) = rows
    again = f'"berth clusters invite {invited}"'
    if invited != cluster:
        raise RefusedError(
            "JOIN_TOKEN_FOR_ANOTHER", f'the join token is for cluster "{invited}". Pass --cluster {invited}.'
        )
    if revoked_at is not None:
        raise RefusedError("CLUSTER_REVOKED", f'cluster "{cluster}" has been revoked. Get a new token from {again}.')
    if used_at is not None:
        for (known,) in transaction.query("SELECT chain FROM cluster_certificates WHERE cluster = ?", cluster):
            if certificate_of(bytes(known)).public_key() == certificate_of(chain).public_key():
                return bytes(known)
        raise RefusedError(
            "JOIN_TOKEN_USED",
            "the join token has been used. Start the agent with the state folder that it joined with, "
            f'or run "berth clusters revoke {cluster}" and get a new token from {again}.',
        )
    if expires_at <= transaction.now:
        raise RefusedError("JOIN_TOKEN_EXPIRED", f"the join token has expired. Get a new one from {again}.")
    transaction.execute("UPDATE invitations SET used_at = ? WHERE cluster = ?", transaction.now, cluster)
    _list(transaction, cluster, chain, transaction.now)
    return chain


def renew(transaction: Transaction, in_use: bytes, chain: bytes) -> None:
    """List a new certificate beside the one with this digest, in place of any other of its cluster."""
    cluster, issued_at = _listed(transaction, in_use)
    transaction.execute("DELETE FROM cluster_certificates WHERE cluster = ? AND digest != ?", cluster, in_use)
    _list(transaction, cluster, chain, max(transaction.now, issued_at + 0.001))  # Even if the clock has stepped back.


def confirm(transaction: Transaction, in_use: bytes) -> str:
    """Drop the certificates older than the one with this digest, and return their cluster."""
    cluster, issued_at = _listed(transaction, in_use)
    if transaction.query(
        "DELETE FROM cluster_certificates WHERE cluster = ? AND issued_at < ? RETURNING 1", cluster, issued_at
    ):
        transaction.announce("routes")
    return cluster


def revoke(transaction: Transaction, cluster: str) -> None:
    """End the cluster's token, certificates and lanes."""
    if not transaction.query(
        "UPDATE invitations SET revoked_at = coalesce(revoked_at, ?) WHERE cluster = ? RETURNING 1",
        transaction.now,
        cluster,
    ):
        raise NotFoundError(
            "NO_SUCH_CLUSTER", f'no cluster "{cluster}" has been invited. "berth clusters" shows the names.'
        )
    transaction.execute("DELETE FROM cluster_certificates WHERE cluster = ?", cluster)
    transaction.execute("DELETE FROM lanes WHERE cluster = ?", cluster)
    transaction.announce("routes")


def _list(transaction: Transaction, cluster: str, chain: bytes, issued_at: float) -> None:
    row = (certificate_digest(chain), cluster, chain, issued_at)
    transaction.insert("cluster_certificates", ("digest", "cluster", "chain", "issued_at"), [row])
    transaction.announce("routes")


def _listed(transaction: Transaction, digest: bytes) -> tuple[str, float]:
    for cluster, issued_at in transaction.query(
        "SELECT cluster, issued_at FROM cluster_certificates WHERE digest = ?", digest
    ):
        return cluster, issued_at
    raise RefusedError(
        "CLUSTER_REVOKED",
        'the certificate has been revoked or replaced. Get a new token from "berth clusters invite".',
    )
