import asyncio
import random
import threading

from berth_core.syntax.selectors import matches, parse_selector
from berth_ledger import tokens
from berth_ledger.jobs.reads.label_matcher import LabelMatcher
from berth_runtime.turns import served_user

ENDLESS = "WITH RECURSIVE up (i) AS (SELECT 0 UNION ALL SELECT 1 - i FROM up) SELECT count(*) FROM up"


def read_as(books, user, work):
    async def serve():
        served_user.set(user)
        return await books.ledger.read(work)

    return asyncio.create_task(serve())


def test_berths_own_reads_and_other_users_go_past_a_users_many_reads(books):
    release = threading.Event()

    async def scenario():
        stuck = [read_as(books, "greedy", lambda _: release.wait()) for _ in range(20)]
        try:
            assert await asyncio.wait_for(read_as(books, "other", tokens.valid), 60) == {}
            stuck += [read_as(books, f"user-{number}", lambda _: release.wait()) for number in range(20)]
            await asyncio.sleep(0)
            assert await asyncio.wait_for(books.ledger.read(tokens.valid), 60) == {}
        finally:
            release.set()
        await asyncio.gather(*stuck)

    books.run(scenario())


def test_a_statement_stops_when_its_caller_leaves(books):
    began, endings = threading.Event(), []

    def endless(transaction):
        transaction.require_caller = began.set  # So that only the running statement can notice.
        try:
            transaction.query(ENDLESS)
        except Exception as error:
            endings.append(type(error).__name__)
            raise

    async def scenario():
        reading = read_as(books, "user", endless)
        await asyncio.to_thread(began.wait)
        reading.cancel()
        assert await read_as(books, "user", tokens.valid) == {}

    books.run(scenario())
    assert endings in (["InterruptError"], ["CallerLeftError"])


def test_the_matcher_agrees_with_testing_each_term():
    dice, verdicts = random.Random(1), set()
    forms = ["{}", "!{}", "{}={}", "{}!={}", "{}>{}", "{}<{}", "{} in ({},x)", "{} notin ({},x)"]
    for _ in range(500):
        terms = [dice.choice(forms).format(dice.choice("abc"), dice.randrange(4)) for _ in range(dice.randint(1, 4))]
        selector = parse_selector(",".join(terms))
        matcher = LabelMatcher(selector)
        for _ in range(10):
            labels = {key: dice.choice("0123x") for key in dice.sample("abcd", dice.randrange(5))}
            verdicts.add(expected := matches(selector, labels))
            assert matcher.matches(labels.items()) == expected, (terms, labels)
    assert verdicts == {True, False}
