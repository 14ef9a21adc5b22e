"""Users' tokens. The ledger holds their hashes only. A row outlives its token, so that a name is never reused."""

from typing import NamedTuple

from berth_ledger.db.database import Row, Transaction


class Token(NamedTuple):
    owner: str
    name: str
    admin: int
    created_by: str
    created_at: float
    expires_at: float | None
    revoked_at: float | None


_COLUMNS = ", ".join(Token._fields)


def create(
    transaction: Transaction, digest: bytes, owner: str, name: str, *, admin: bool, by: str, seconds: float | None
) -> Token | None:
    """Return the new token, or None if its name is taken."""
    if transaction.query("SELECT 1 FROM tokens WHERE owner = ? AND name = ?", owner, name):
        return None
    now = transaction.now
    token = Token(owner, name, int(admin), by, now, None if seconds is None else now + seconds, None)
    transaction.insert("tokens", ("digest", *Token._fields), [(digest, *token)])
    return token


def revoke(transaction: Transaction, owner: str, name: str) -> Token | None:
    rows = transaction.query(
        f"UPDATE tokens SET revoked_at = coalesce(revoked_at, ?) WHERE owner = ? AND name = ? RETURNING {_COLUMNS}",
        transaction.now,
        owner,
        name,
    )
    return Token(*rows[0]) if rows else None


def is_revoked(transaction: Transaction, owner: str, name: str) -> bool:
    sql = "SELECT revoked_at IS NOT NULL FROM tokens WHERE owner = ? AND name = ?"
    return bool(transaction.value(sql, owner, name))


def valid(transaction: Transaction) -> dict[bytes, Token]:
    """Return the tokens that work now, by digest."""
    rows = transaction.query(
        f"SELECT digest, {_COLUMNS} FROM tokens WHERE revoked_at IS NULL AND (expires_at IS NULL OR expires_at > ?)",
        transaction.now,
    )
    return {bytes(digest): Token(*rest) for digest, *rest in rows}


def page(transaction: Transaction, owner: str, after: tuple[str, str], limit: int) -> list[Token]:
    """Return one user's tokens, or with no owner everyone's, that follow a user and a name."""
    only: Row = (owner,) if owner else ()
    rows = transaction.query(
        f"""SELECT {_COLUMNS} FROM tokens WHERE (owner, name) > (?, ?) {"AND owner = ?" if owner else ""}
        ORDER BY owner, name LIMIT ?""",
        *after,
        *only,
        limit,
    )
    return [Token(*row) for row in rows]


def owners(transaction: Transaction) -> set[str]:
    """Return the users who have or had a token."""
    return {owner for (owner,) in transaction.query("SELECT DISTINCT owner FROM tokens")}
