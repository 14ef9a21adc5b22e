"""The blobs that say whose a store is, and which."""

LEDGER_KEY = "marks/ledger"  # Holds the identity of the ledger.


def key_of(store_id: str) -> str:
    """A store is known by having this blob, so that copies which mark one at once cannot undo each other."""
    return f"marks/{store_id}"
