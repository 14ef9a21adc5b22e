import asyncio
import itertools

from berth_runtime.turns import served_user
from berth_submit.intake.pacing import Pacer

LARGE = 15 * 2**20


def start(pacer, user, steps, size):
    async def run():
        served_user.set(user)
        return await pacer.run(steps, size, has_files=True)

    return asyncio.create_task(run())


def endless(name, log):
    log.append(f"{name} began")
    try:
        yield from itertools.repeat(None)
    finally:
        log.append(f"{name} stopped")


def short(result):
    yield
    return result


def test_an_endless_file_holds_up_no_other_user_and_stops_when_its_caller_leaves():
    async def scenario():
        pacer, log = Pacer(), []
        first, second = (start(pacer, "ann", endless(name, log), LARGE) for name in ("first", "second"))
        assert await start(pacer, "bob", short("large"), LARGE) == "large"
        assert await start(pacer, "ann", short("small"), 100) == "small"
        assert log == ["first began"]
        second.cancel()
        first.cancel()
        await asyncio.wait([first, second])
        assert log == ["first began", "first stopped"]

    asyncio.run(scenario())
