import asyncio

from berth_ledger import groups
from berth_ledger.database import Ledger
from berth_runtime.config import Config

_CHECK_SECONDS = 1.0


async def keep_house(config: Config, ledger: Ledger) -> None:
    """Fail groups that have run out of time. Every Submit does this, and the first to get there acts."""
    while True:
        if await ledger.read(groups.overdue):
            await ledger.write(groups.enforce_deadlines)
        await asyncio.sleep(_CHECK_SECONDS)
