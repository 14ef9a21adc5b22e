from berth_ledger.database import Ledger
from berth_ledger.sqlite import SqliteLedger
from berth_runtime.config import Config
from berth_runtime.state_dir import StateDir


def open_ledger(config: Config, state: StateDir) -> Ledger:
    """Open the ledger that a configuration names. Raises InputError if it cannot be used."""
    return SqliteLedger(state.ledger)
