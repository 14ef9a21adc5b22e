"""Which agent may act for each cluster, and what operators have closed."""

from collections.abc import Iterable

from berth_core.errors import SUPERSEDED
from berth_ledger import leases
from berth_ledger.db.database import LeaseLostError, Transaction
from berth_ledger.db.schema import RUNS_PER_JOB

WHOLE_CLUSTER = ""  # In place of a node's name.


def accept_agent(
    transaction: Transaction, cluster: str, fence: int, incarnation: int, store_id: str, abilities: Iterable[str]
) -> str | None:
    """Make this agent the cluster's one, or return the reason why it cannot be."""
    if not leases.is_current(transaction, "cluster", cluster, fence):
        raise LeaseLostError("another Commit has taken over the cluster")
    for known_incarnation, known_store in transaction.query(
        "SELECT incarnation, store_id FROM clusters WHERE name = ?", cluster
    ):
        if incarnation < known_incarnation:
            return SUPERSEDED
        # It would answer "gone" for every run of the other, and they would all be started again.
        if store_id != known_store and transaction.value(
            "SELECT 1 FROM runs WHERE cluster = ? AND ended_at IS NULL LIMIT 1", cluster
        ):
            return "its agent lacks the state that holds its open runs; restore that, or give the cluster up"
    transaction.execute(
        """INSERT INTO clusters (name, incarnation, store_id, abilities) VALUES (?, ?, ?, ?)
        ON CONFLICT (name) DO UPDATE
        SET incarnation = excluded.incarnation, store_id = excluded.store_id, abilities = excluded.abilities""",
        cluster,
        incarnation,
        store_id,
        " ".join(abilities),
    )
    return None


def is_superseded(transaction: Transaction, cluster: str, incarnation: int) -> bool:
    return bool(transaction.value("SELECT 1 FROM clusters WHERE name = ? AND incarnation > ?", cluster, incarnation))


def abilities(transaction: Transaction) -> dict[str, list[str]]:
    """Return what each cluster that has ever been in contact can run."""
    return {name: listed.split() for name, listed in transaction.query("SELECT name, abilities FROM clusters")}


def cordons(transaction: Transaction, cluster: str) -> frozenset[str]:
    """Return the names of the nodes that are closed to new runs, and WHOLE_CLUSTER if that is."""
    return frozenset(node for (node,) in transaction.query("SELECT node FROM cordons WHERE cluster = ?", cluster))


def cordons_after(transaction: Transaction, cluster: str, node: str, limit: int) -> list[tuple[str, str]]:
    sql = "SELECT cluster, node FROM cordons WHERE (cluster, node) > (?, ?) ORDER BY cluster, node LIMIT ?"
    return transaction.query(sql, cluster, node, limit)


def has_cordon(transaction: Transaction, cluster: str, node: str) -> bool:
    return node in cordons(transaction, cluster)


def set_cordon(transaction: Transaction, cluster: str, node: str, cordoned: bool) -> None:
    transaction.execute("DELETE FROM cordons WHERE cluster = ? AND node = ?", cluster, node)
    if cordoned:
        transaction.insert("cordons", ("cluster", "node"), [(cluster, node)])
    transaction.announce("orders")


def count_open_runs(transaction: Transaction) -> dict[str, int]:
    """By cluster, also for one that has left the configuration."""
    return dict(transaction.query("SELECT cluster, count(*) FROM runs WHERE ended_at IS NULL GROUP BY cluster"))


def cordoned(transaction: Transaction) -> set[str]:
    """Return the clusters that are closed as a whole."""
    return {cluster for (cluster,) in transaction.query("SELECT cluster FROM cordons WHERE node = ?", WHOLE_CLUSTER)}


def places_of(transaction: Transaction, first_job: int, last_job: int) -> dict[tuple[str, str], int]:
    """Count the open runs of a range of jobs, by cluster and node."""
    rows = transaction.query(
        "SELECT cluster, node, count(*) FROM runs WHERE ended_at IS NULL AND id BETWEEN ? AND ? GROUP BY cluster, node",
        first_job * RUNS_PER_JOB,
        (last_job + 1) * RUNS_PER_JOB - 1,
    )
    return {(cluster, node): count for cluster, node, count in rows}
