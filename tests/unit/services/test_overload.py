"""What Submit holds at once stays bounded."""

import asyncio
import time
from collections import Counter

import pytest

from berth_core.errors import UnavailableError
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, writes
from berth_ledger.tokens import Token
from berth_runtime.config.schema import Limits
from berth_runtime.errors import OverloadError
from berth_runtime.server import rate_limits
from berth_runtime.server.rate_limits import RateLimiter
from berth_submit.api.authentication import Credentials, digest, new_secret
from berth_submit.intake.job_limits import JobLimits


class CountingLedger:
    def __init__(self, answer):
        self.answer, self.reads = answer, 0

    async def read(self, _work):
        self.reads += 1
        return self.answer.copy() if isinstance(self.answer, dict) else self.answer

    read_at_once = read


@pytest.mark.parametrize(("size", "held", "reason"), [(1, 2048, "TOO_MANY_CALLS"), (16 << 20, 4, "TOO_MANY_BYTES")])
def test_one_user_gets_half_of_what_is_held_at_once(size, held, reason):
    async def scenario():
        gate, request, release = RateLimiter(Limits(), 0), bytes(size), asyncio.Event()

        async def receive():
            return request

        def call(user):
            return asyncio.create_task(gate.admit(user, False, receive, lambda _: release.wait()))

        calls = [*(call("greedy") for _ in range(held)), call("modest")]
        with pytest.raises(OverloadError) as refusal:
            await call("greedy")
        assert refusal.value.reason == reason
        release.set()
        assert all(await asyncio.gather(*calls))
        assert await call("greedy")

    asyncio.run(scenario())


def test_wrong_tokens_share_one_read_and_a_change_made_elsewhere_arrives():
    async def scenario():
        secret, ledger = new_secret(), CountingLedger({})
        credentials = Credentials(ledger, "folder", "root")
        running = asyncio.create_task(credentials.run())
        flood = (credentials.authenticate(new_secret()) for _ in range(2000))
        answers = await asyncio.gather(*flood, return_exceptions=True)
        assert Counter(type(answer) for answer in answers) == {type(None): 256, OverloadError: 1744}
        assert ledger.reads <= 2
        ledger.answer[digest(secret)] = Token("user", "name", 0, "root", time.time(), None, None)
        assert (await credentials.authenticate(secret)).user == "user"
        ledger.answer.clear()
        async with asyncio.timeout(10):
            while await credentials.authenticate(secret):
                await asyncio.sleep(0.05)
        running.cancel()

    asyncio.run(scenario())


def test_jobs_are_not_counted_again_far_from_a_limit():
    async def scenario():
        ledger = CountingLedger((Counter(), 0))
        backlog = JobLimits(Limits(), ledger)
        for number in range(1, 1000):
            async with backlog.room_for("user", 1):
                backlog.note("user", 1, number)
        assert ledger.reads == 1

    asyncio.run(scenario())


@pytest.mark.parametrize("retried", [False, True])
def test_the_routine_sees_what_other_submits_add(books, monkeypatch, retried):
    looks, real = [], writes.unfinished
    monkeypatch.setattr(writes, "unfinished", lambda transaction: looks.append(1) or real(transaction))
    monkeypatch.setattr("berth_submit.intake.job_limits._ROUTINE_SECONDS", 0.001)
    (cancelled,) = books.submit()
    books.write(cancels.cancel, [cancelled], "team", "")
    backlog = JobLimits(Limits(unfinishedJobsPerUser=1), books.ledger)

    async def follow():
        until = len(looks) + 3
        async with asyncio.timeout(30):
            while len(looks) < until:
                await asyncio.sleep(0.001)

    async def start():
        return asyncio.create_task(backlog.run())

    async def ask():
        async with backlog.room_for("team", 1):
            pass

    routine = books.run(start())
    books.run(follow())
    if retried:
        books.write(writes.retry, Request("team", ""), cancelled, False)
    else:
        books.submit()
    books.run(follow())
    routine.cancel()
    with pytest.raises(OverloadError, match="has 1 unfinished"):
        books.run(ask())


def test_uploads_that_stall_do_not_block_their_users_other_calls(monkeypatch):
    monkeypatch.setattr(rate_limits, "_PROMPT_SECONDS", 0.01)

    async def scenario():
        gate = RateLimiter(Limits(), 0)

        async def receive():
            return b"get"

        stalled = [asyncio.create_task(gate.admit("team", False, asyncio.Event().wait, None)) for _ in range(7)]
        await asyncio.sleep(0)
        assert await gate.admit("team", False, receive, lambda data: asyncio.sleep(0, data)) == b"get"
        assert not any(each.done() for each in stalled)

    asyncio.run(scenario())


def test_a_large_call_that_fails_leaves_alone_the_tasks_that_met_the_same_error():
    """Writes that shared a commit share its error."""

    async def scenario():
        failed, go_on = asyncio.get_running_loop().create_future(), asyncio.Event()

        async def background():
            with pytest.raises(UnavailableError):
                await failed
            await go_on.wait()
            return "alive"

        async def receive():
            return bytes(2**20)

        async def answer(_):
            await asyncio.sleep(0)
            raise failed.exception()

        task = asyncio.create_task(background())
        failed.set_exception(UnavailableError("the ledger cannot be used"))
        with pytest.raises(UnavailableError):
            await RateLimiter(Limits(), 0).admit("team", False, receive, answer)
        go_on.set()
        return await asyncio.wait_for(task, 60)

    assert asyncio.run(scenario()) == "alive"


def test_few_chunks_are_held_at_once_and_a_user_with_none_finds_room():
    async def scenario():
        gate, release, received = RateLimiter(Limits(), 0), asyncio.Event(), Counter()

        def call(user):
            async def receive():
                received[user] += 1
                return b""

            # Their replies are not taken.
            return asyncio.create_task(
                gate.admit_chunk(user, receive, lambda _: asyncio.sleep(0), lambda _: release.wait())
            )

        calls = [call("greedy") for _ in range(128)]
        with pytest.raises(OverloadError, match="as many chunks"):
            await call("greedy")
        calls += [call(f"user-{number}") for number in range(20) for _ in range(4)]
        while received.total() < 10:
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        assert sorted(received.values()) == [1, 1, 1, 1, 1, 1, 4]
        release.set()
        await asyncio.gather(*calls)
        assert received.total() == len(calls)

    asyncio.run(scenario())


@pytest.mark.parametrize("stalls_in", ["receive", "send"])
def test_users_who_stall_in_mid_chunk_leave_room_for_others_and_still_hold_few_chunks(monkeypatch, stalls_in):
    monkeypatch.setattr("berth_runtime.server.rate_limits._SLOW_CHUNK_SECONDS", 0)

    async def scenario():
        gate, release, stalled = RateLimiter(Limits(), 0), asyncio.Event(), []

        async def prompt(*_):
            return b""

        async def stall(*_):
            stalled.append(1)
            await release.wait()
            return b""

        def stalling(users):
            steps = {"receive": prompt, "answer": prompt, "send": prompt, stalls_in: stall}
            return asyncio.gather(*(gate.admit_chunk(f"user-{n}", **steps) for n in users for _ in range(2)))

        first = stalling(range(25))
        await gate.admit_chunk("other", prompt, prompt, prompt)
        second = stalling(range(25, 60))
        while len(stalled) < 34:
            await asyncio.sleep(0)
        for _ in range(20):
            await asyncio.sleep(0)
        assert len(stalled) == 34
        release.set()
        await asyncio.gather(first, second)

    asyncio.run(asyncio.wait_for(scenario(), 30))
