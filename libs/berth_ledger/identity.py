"""A ledger's random identity, by which an agent tells whose runs it holds. A backup has the same one."""

from berth_ledger.db.database import Transaction


def ledger_id(transaction: Transaction) -> str:
    return str(transaction.value("SELECT id FROM identity"))


def begin_adoption(transaction: Transaction, cluster: str, user: str, seconds: float) -> None:
    """Take a cluster from another ledger if its agent is heard from soon. A standing order could do harm much later."""
    end_adoption(transaction, cluster)
    transaction.insert("adoptions", ("cluster", "owner", "expires_at"), [(cluster, user, transaction.now + seconds)])


def end_adoption(transaction: Transaction, cluster: str) -> None:
    transaction.execute("DELETE FROM adoptions WHERE cluster = ?", cluster)


def adopter(transaction: Transaction, cluster: str) -> str:
    """Return who is adopting the cluster now, if anybody is."""
    sql = "SELECT owner FROM adoptions WHERE cluster = ? AND expires_at > ?"
    return str(transaction.value(sql, cluster, transaction.now) or "")


def owns(transaction: Transaction, cluster: str, agents_ledger_id: str, store_id: str) -> bool:
    """Whether an agent's runs are this ledger's. One that remembers no ledger is known by its store."""
    if agents_ledger_id:
        return agents_ledger_id == ledger_id(transaction)
    return bool(transaction.value("SELECT 1 FROM clusters WHERE name = ? AND store_id = ?", cluster, store_id))
