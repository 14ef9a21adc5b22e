"""Faults that pause, kill or drain processes."""

import asyncio
import signal
from functools import partial

import psutil

from tests.faults.rig.fleet import until
from tests.faults.rig.nemesis.turn import DRAIN_SECONDS, LONG_SECONDS, START_SECONDS, Kind


async def _pause(turn):
    if not (member := turn.pick(turn.fleet.members)):
        return None
    process = member.process
    with turn.using(member):
        process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(turn.seconds)
            stopped = process.poll() is None and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
        finally:
            process.send_signal(signal.SIGCONT)
    return stopped and member.name


async def _end(turn, drain=False, service=None):
    if not (member := turn.pick(turn.fleet.copies_of(service) if service else turn.fleet.members)):
        return None
    process = member.process
    with turn.using(member):
        member.draining = drain
        process.send_signal(signal.SIGTERM if drain else signal.SIGKILL)
        if not await until(lambda: process.poll() is not None, DRAIN_SECONDS):
            turn.fleet.troubles.append(f"{member.name} still ran {DRAIN_SECONDS} s after SIGTERM")
            process.kill()
        await until(lambda: member.serving, START_SECONDS)
    # A trap may have killed it in mid-drain.
    return (not drain or process.returncode == 0) and member.name


async def _restart(members):
    processes = [member.process for member in members]
    for process in processes:
        process.kill()
    await until(lambda: all(process.poll() is not None for process in processes), DRAIN_SECONDS)
    await until(lambda: all(member.serving for member in members), START_SECONDS)


async def _kill_rebalancers(turn):
    """Every copy goes, so that the one which runs the plan surely does."""
    members = turn.fleet.copies_of("rebalancer")
    if not turn.is_free(*members):
        return None
    with turn.using(*members):
        if not await until(lambda: turn.traffic.mover.in_mid_plan and all(each.serving for each in members), 5):
            return None
        await _restart(members)
    return "every rebalancer"


async def _use_wrong_ledger(turn):
    """Every Commit goes, since Commit gives the agents their orders. Submit stays, or it would store jobs there."""
    members = turn.fleet.copies_of("commit")
    on_hosts = turn.fleet.host_journal.read_text()
    # An agent with no runs refuses no ledger, and tries that follow one another would never let a run start.
    if not (turn.is_free(*members) and on_hosts.count('"start"') > on_hosts.count('"end"')):
        return None

    def refusals():
        return sum(turn.fleet.log(member).count("holds runs of another ledger") for member in members)

    async def restart(config_name):
        for member in members:
            member.config_name = config_name or member.name
        await _restart(members)

    with turn.using(*members):
        before = refusals()
        try:
            await restart(turn.fleet.configure_wrong_ledger())
            refused = await until(lambda: refusals() > before, LONG_SECONDS)
            await asyncio.sleep(turn.seconds)
        finally:
            await restart(None)
    return refused and "every commit"


KINDS = {
    "pause": Kind(8, _pause),
    "kill": Kind(3, _end),
    "kill-worker": Kind(2, partial(_end, service="worker")),
    "drain": Kind(2, partial(_end, drain=True)),
    "kill-rebalancers": Kind(1, _kill_rebalancers),
    "wrong-ledger": Kind(1, _use_wrong_ledger),
}
