import asyncio
import threading

from berth_runtime.turns import Turns, served_user


def as_user(user, work):
    async def serve():
        served_user.set(user)
        return await work

    return asyncio.create_task(serve())


def test_a_user_waits_for_one_of_anothers_many_turns():
    async def check():
        turns, order = Turns("test", 1), []

        async def note():
            async with turns.take():
                order.append(served_user.get())
                await asyncio.sleep(0)

        await asyncio.gather(*(as_user(user, note()) for user in "aaaabbc"))
        assert "".join(order) == "abcabaa"

    asyncio.run(check())


def test_work_is_asked_to_stop_when_its_caller_leaves_and_keeps_the_turn_until_it_has():
    async def check():
        turns, order = Turns("test", 2), []
        began, asked, may_end = threading.Event(), threading.Event(), threading.Event()

        def slow():
            began.set()
            may_end.wait()
            order.append("left")
            raise RuntimeError("stopped")

        left = as_user("a", turns.in_thread(slow, asked.set))
        await asyncio.to_thread(began.wait)
        left.cancel()
        await asyncio.to_thread(asked.wait)
        again = as_user("a", turns.in_thread(lambda: order.append("again"), asked.set))
        await as_user("b", turns.in_thread(lambda: order.append("other"), asked.set))
        may_end.set()
        await again
        assert order == ["other", "left", "again"]
        assert left.cancelled()

    asyncio.run(check())
