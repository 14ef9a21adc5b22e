"""Remembers which ledger the agent's runs belong to, so that no other can stop them or take their results."""

import asyncio
import logging
from pathlib import Path

from berth_connectors.durable import write_atomically

log = logging.getLogger(__name__)


class LedgerBinding:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "ledger-id"
        # Empty until a ledger with an identity has accepted this agent.
        self.ledger_id = self._path.read_text().strip() if self._path.exists() else ""
        # One for each open stream of that ledger. It is set when the agent passes to another.
        self.streams: set[asyncio.Event] = set()

    def bind(self, ledger_id: str) -> None:
        """Blocks for a flush, so that no reservation comes between the caller's check for runs and the change."""
        if ledger_id == self.ledger_id:
            return
        write_atomically(self._path, f"{ledger_id}\n".encode())
        if self.ledger_id:
            log.warning("now serves the ledger %s, in place of %s", ledger_id, self.ledger_id)
        self.ledger_id = ledger_id
        for stream in self.streams:
            stream.set()
        self.streams.clear()
