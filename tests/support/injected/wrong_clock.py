"""Gives a process a wall clock that jumps when its test says so. Its monotonic clock stays true.

The clock is a file of doubles that both sides map: how often it was read while wrong, how many jumps it has, and for
each jump its true time and the offset from then on.
"""

import bisect
import datetime
import mmap
import time
import types

MOST_JUMPS = 8000
_true_time = time.time


class Clock:
    def __init__(self, path):
        with open(path, "a+b") as file:
            file.truncate(8 * (2 + 2 * MOST_JUMPS))
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._times, self._offsets = self._cells[2::2], self._cells[3::2]

    @property
    def wrong_readings(self):
        return self._cells[0]

    def jump(self, when, offset):
        count = int(self._cells[1])
        self._times[count], self._offsets[count] = when, offset
        self._cells[1] = count + 1

    def shown_at(self, true_time):
        passed = bisect.bisect(self._times, true_time, hi=int(self._cells[1]))
        if not passed or not (offset := self._offsets[passed - 1]):
            return true_time
        self._cells[0] += 1
        return true_time + offset


def lay(path, is_agent):
    clock = Clock(path)
    true_module = types.SimpleNamespace(**vars(time))
    time.time = lambda: clock.shown_at(_true_time())
    time.time_ns = lambda: int(time.time() * 1e9)

    class WrongDatetime(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.datetime.fromtimestamp(time.time(), tz)

    from berth_ledger.db import sqlite
    from berth_runtime.doctor import files
    from berth_runtime.rpc import issuing, tls

    # The built-in class cannot be changed. These are the modules through which services read it.
    files.datetime = issuing.datetime = tls.datetime = WrongDatetime
    sqlite.time = true_module  # A ledger has one clock, as PostgreSQL's is the server's.
    if is_agent:
        _keep_the_journal_true(clock, true_module)


def _keep_the_journal_true(clock, true_module):
    """Simulated runs take their true time, as real ones do. All that the agent hears of them has the wrong stamps."""
    import msgspec

    from berth_connectors.simulated import connector

    connector.time = true_module
    cluster = connector.SimulatedConnector

    def restamp(status):
        times = {name: clock.shown_at(getattr(status, name)) for name in ("started_at", "ended_at")}
        return msgspec.structs.replace(status, **times)

    class Events:
        def __init__(self, events):
            self._events = events

        def __getattr__(self, name):
            return getattr(self._events, name)

        def runs_found(self, runs):
            self._events.runs_found([run._replace(status=restamp(run.status)) for run in runs])

        def runs_changed(self, statuses):
            self._events.runs_changed({uid: restamp(status) for uid, status in statuses.items()})

    def restamping(method):
        async def call(self, uids):
            return list(map(restamp, await method(self, uids)))

        return call

    for name in ("start", "abort", "stop"):
        setattr(cluster, name, restamping(getattr(cluster, name)))
    real_open = cluster.open
    cluster.open = lambda self, events: real_open(self, Events(events))
