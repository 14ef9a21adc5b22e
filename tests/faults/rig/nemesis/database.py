"""Faults of PostgreSQL, and the synchronous standby that takes its place."""

import asyncio
import shutil
from contextlib import ExitStack
from urllib.parse import urlsplit

from tests.faults.rig.nemesis import disks
from tests.faults.rig.nemesis.turn import Kind
from tests.support.mesh import wait_until
from tests.support.postgres import Postgres

# A standby inherits these. Without the first, every write would wait 5 s for it after a restart.
_SETTINGS = {"wal_retrieve_retry_interval": "100ms", "wal_keep_size": "512MB"}


class Pair:
    """The fleet's server and its standby. Every method blocks."""

    def __init__(self, fleet):
        self._fleet = fleet
        self._stacks = {}  # What ends each server.

    def open(self):
        primary = self._fleet.postgres
        for name, value in _SETTINGS.items():
            primary.value(f"ALTER SYSTEM SET {name} = '{value}'")
        self._stacks[primary] = ExitStack()
        self._stacks[primary].callback(shutil.rmtree, primary.home / "data")  # Its owner removes the rest.
        self._give_a_disk(primary)
        self.add_standby()

    def close(self):
        for stack in self._stacks.values():
            stack.close()

    def add_standby(self):
        primary, stack = self._fleet.postgres, ExitStack()
        self.standby = stack.enter_context(Postgres(primary.folder, primary))
        self._stacks[self.standby] = stack
        self.standby.value("ALTER SYSTEM SET fsync = off")  # Its machine never crashes, and each write waits for it.
        self._give_a_disk(self.standby)
        self._wait_for_standby("async")
        primary.value("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.value("SELECT pg_reload_conf()")
        primary.value("CHECKPOINT")  # It is the checkpointer that tells the others to wait for a standby.

    def promote(self):
        """Return the old primary, which is dead."""
        old, fleet = self._fleet.postgres, self._fleet
        # Writes from before it was synchronous, or from just before a restart, were seen without its word.
        self._wait_for_standby("sync")
        self.standby.value("ALTER SYSTEM RESET synchronous_standby_names")
        self.standby.value("ALTER SYSTEM RESET fsync")
        self.standby.value("SELECT pg_reload_conf()")
        old.stop("immediate")
        assert self.standby.value("SELECT pg_promote()")
        fleet.postgres, fleet.ledger_url = self.standby, self.standby.url(urlsplit(fleet.ledger_url).path[1:])
        return old

    def discard(self, server):
        self._stacks.pop(server).close()

    def _wait_for_standby(self, state):
        primary = self._fleet.postgres
        written = primary.value("SELECT pg_current_wal_flush_lsn()")
        sql = f"SELECT count(*) FROM pg_stat_replication WHERE sync_state = '{state}' AND flush_lsn >= '{written}'"
        wait_until(lambda: primary.value(sql))

    def _give_a_disk(self, server):
        server.stop()
        if disks.can_mount():
            self._stacks[server].enter_context(disks.own_disk(server.home / "data/base", keep=False))
        self._stacks[server].callback(server.stop, "immediate")
        server.start()


async def prepare(fleet, stack):
    if fleet.postgres:
        fleet.pair = Pair(fleet)
        stack.callback(fleet.pair.close)
        await asyncio.to_thread(fleet.pair.open)


def _lacks_postgres(postgres):
    return "" if postgres else "PostgreSQL"


async def _restart(turn):
    if not turn.is_free("database"):
        return None
    mode = turn.dice.choice(["immediate", "immediate", "fast"])
    with turn.using("database"):
        await asyncio.to_thread(turn.fleet.postgres.restart, mode=mode)
    return f"database, {mode}"


async def _fail_over(turn):
    fleet = turn.fleet
    if not (fleet.upgraded.is_set() and turn.is_free("database")):
        return None
    port = fleet.pair.standby.port

    async def follow(relay, promoted):
        """One that is early finds the standby still read-only."""
        if (when := turn.dice.choice(["early", "at once", "at once", "late"])) != "early":
            await promoted
        await asyncio.sleep(turn.seconds if when == "late" else 0)
        relay.target_port = port

    with turn.using("database"):
        promoted = asyncio.create_task(asyncio.to_thread(fleet.pair.promote))
        await asyncio.gather(*(follow(each.to_database, promoted) for each in fleet.members if each.to_database))
        await asyncio.to_thread(fleet.pair.discard, await promoted)
        await asyncio.to_thread(fleet.pair.add_standby)
    return "database"


KINDS = {
    "database-restart": Kind(1, _restart, _lacks_postgres),
    "database-failover": Kind(1, _fail_over, _lacks_postgres),
}
