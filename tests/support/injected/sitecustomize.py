"""Lays traps in the services of a test's mesh, so that the product needs no hooks. See tests/support/traps.py.

TEST_SABOTAGE also plants the bugs of planted_bugs.py, which the chaos checker has to find.
"""

import os
import sys


def _name_of(work, *_):
    return getattr(work, "func", work).__name__.replace("_submit_for_user", "submit")


def _lay_traps(folder, service):
    import asyncio
    import functools
    import signal

    async def reach(point):
        trap = os.path.join(folder, point)
        try:
            with open(trap) as stream:
                action = stream.read()
            if action == "kill":
                os.unlink(trap)  # Of several copies that come here at once, only one succeeds.
        except FileNotFoundError:
            return
        with open(f"{trap}.reached", "a") as marks:
            marks.write("x")
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        while os.path.exists(trap):
            await asyncio.sleep(0.01)

    def surround(owner, method, name):
        original = getattr(owner, method)

        @functools.wraps(original)
        async def trapped(self, *args, **kwargs):
            await reach(f"before-{name(*args)}")
            result = await original(self, *args, **kwargs)
            await reach(f"after-{name(*args)}")
            return result

        setattr(owner, method, trapped)

    if service in ("submit", "commit"):
        from berth_ledger.db.database import Ledger

        surround(Ledger, "write", _name_of)
    if service == "agent":
        if "TEST_TRAP_KUBERNETES" in os.environ:
            from berth_connectors.kubernetes.connector import KubernetesConnector as Connector
        else:
            from berth_connectors.simulated.connector import SimulatedConnector as Connector

        for method in ("create", "start", "abort"):
            surround(Connector, method, lambda *_, method=method: method)


if {"TEST_TRAPS", "TEST_CLOCKS"} <= os.environ.keys() and {"serve", "worker"}.intersection(sys.orig_argv):
    import wrong_clock

    wrong_clock.lay(os.path.join(os.environ["TEST_CLOCKS"], os.environ["TEST_MEMBER"]), "agent" in sys.orig_argv)

if "TEST_TRAPS" in os.environ and "serve" in sys.orig_argv:
    _service = sys.orig_argv[sys.orig_argv.index("serve") + 1]
    _lay_traps(os.environ["TEST_TRAPS"], _service)
    if os.environ.get("TEST_SABOTAGE"):
        import planted_bugs

        planted_bugs.plant(os.environ["TEST_SABOTAGE"], _service)
