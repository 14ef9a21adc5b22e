"""Keeps one forecast for each pool, which all who ask share, and bounds what forecasts cost."""

import asyncio
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from berth_core.simulation.forecast import Cause, Estimate, Forecast
from berth_core.syntax.steps import Steps
from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.events import event_log
from berth_ledger.jobs.reads import pool_state
from berth_runtime.config.schema import Config, Pool
from berth_runtime.tasks import Background
from berth_runtime.turns import paced, served_user
from berth_submit.agents import Agents
from berth_submit.forecasts.snapshots import Doubt, growing_groups, take_snapshot

_WORKER = "(forecasts)"  # They take their turns as one more user. No real user's name has a bracket.
_PATIENCE_SECONDS = 2.0
_CPU_SECONDS, _TURN_SECONDS = 5.0, 0.1  # For one forecast, and before another pool's goes on.
_KEPT_FOR_COST = 10  # A forecast serves for so many times as long as it took.
_KEPT_IF_UNCHANGED_SECONDS, _LONGEST_KEPT_SECONDS = 2.0, 60.0
_MOST_QUESTIONS = 1000


class Answer(NamedTuple):
    estimate: Estimate | None = None  # None if the job is not in the queue, or there is no forecast.
    doubts: Sequence[Doubt] = ()
    endless: Mapping[str, int] | None = None  # If no run has a limit: a running job of each user.
    too_large: bool = False


@dataclass
class _Outlook:
    began: float
    cpu_left: float
    event: int = 0  # The last that it reflects.
    last_job: int = 0
    general: Answer = field(default_factory=Answer)  # What holds for every job.
    forecast: Forecast | None = None
    is_whole: bool = True
    cost: float = 0.0  # Seconds.
    rest_until: float = 0.0

    def covers(self, job_id: int, thorough: bool) -> bool:
        if self.forecast is None:
            return self.general.too_large or not thorough
        return job_id in self.forecast.jobs or (not self.is_whole and job_id <= self.last_job)

    def known(self, job_id: int) -> Answer | None:
        """Return the answer unless it takes more work."""
        if self.forecast is None or (self.is_whole and job_id not in self.forecast.jobs):
            return self.general
        estimate = self.forecast.known.get(job_id)
        if estimate is None and (self.cpu_left <= 0 or job_id not in self.forecast.jobs):
            estimate = Estimate(None, Cause.TOO_FAR)
        return self.general._replace(estimate=estimate) if estimate else None

    def work(self, steps: Steps[Estimate]) -> bool:
        """Take one turn, and say whether the question has more steps."""
        began = time.thread_time()
        more = any(time.thread_time() - began > _TURN_SECONDS for _ in paced(steps))
        spent = time.thread_time() - began
        self.cost, self.cpu_left = self.cost + spent, self.cpu_left - spent
        return more


class Forecaster:
    def __init__(self, config: Config, ledger: Ledger, agents: Agents) -> None:
        self._config = config
        self._ledger = ledger
        self._agents = agents
        self._outlooks: dict[str, _Outlook] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._questions: defaultdict[str, dict[int, asyncio.Task[Answer]]] = defaultdict(dict)
        self._background = Background()

    async def ask(self, pool: Pool, job_id: int, *, thorough: bool) -> Answer | None:
        """Return None if the answer takes long. The work goes on, so that it is there for the next question.

        Only a `thorough` question gets a forecast of a pool in which no run has a limit.
        """
        event, questions = await self._ledger.read_at_once(event_log.latest), self._questions[pool.name]
        serves = functools.partial(_serves, job_id, thorough, event, time.monotonic())
        if (outlook := self._outlooks.get(pool.name)) and serves(outlook) and (answer := outlook.known(job_id)):
            return answer
        if (task := questions.get(job_id)) is None:
            if len(questions) >= _MOST_QUESTIONS:
                return None
            task = questions[job_id] = self._background.start(self._answer(pool, job_id, thorough, serves))
            task.add_done_callback(lambda _: questions.pop(job_id))
        await asyncio.wait([task], timeout=_PATIENCE_SECONDS)
        return task.result() if task.done() else None

    async def _answer(self, pool: Pool, job_id: int, thorough: bool, serves: Callable[[_Outlook], bool]) -> Answer:
        served_user.set(_WORKER)
        async with self._locks[pool.name]:
            outlook = self._outlooks.get(pool.name)
            if outlook is None or not serves(outlook):
                await asyncio.sleep(outlook.rest_until - time.monotonic() if outlook else 0)
                await self._drop(pool.name)
                outlook = self._outlooks[pool.name] = await self._look(pool, thorough)
                self._expiries[pool.name] = asyncio.get_running_loop().call_later(
                    _LONGEST_KEPT_SECONDS, lambda: self._background.start(self._expire(pool.name))
                )
            if answer := outlook.known(job_id):
                return answer
            assert outlook.forecast is not None
            turn = functools.partial(outlook.work, outlook.forecast.estimate(job_id))
            try:
                while await self._ledger.in_turn(turn) and outlook.cpu_left > 0:
                    pass
            except Exception:
                await self._drop(pool.name)
                raise
            outlook.rest_until = time.monotonic() + outlook.cost
            return outlook.known(job_id) or outlook.general._replace(estimate=Estimate(None, Cause.TOO_FAR))

    async def _look(self, pool: Pool, thorough: bool) -> _Outlook:
        outlook, ledger = _Outlook(time.monotonic(), _CPU_SECONDS), self._ledger
        outlook.event, outlook.last_job = await ledger.read(_latest)
        try:
            if not thorough and (endless := await ledger.read(pool_state.endless_runs, pool.name)) is not None:
                outlook.general = Answer(None, await growing_groups(self._config, ledger, pool.name, {}), endless)
            else:
                snapshot, doubts, outlook.is_whole = await take_snapshot(self._config, ledger, self._agents, pool)
                outlook.forecast, outlook.general = Forecast(snapshot, paced), Answer(doubts=doubts)
        except pool_state.TooLargeError:
            outlook.general = Answer(too_large=True)
        outlook.cost = time.monotonic() - outlook.began
        outlook.rest_until = time.monotonic() + outlook.cost
        return outlook

    async def _expire(self, pool: str) -> None:
        async with self._locks[pool]:
            await self._drop(pool)

    async def _drop(self, pool: str) -> None:
        """Call this with the pool's lock."""
        if outlook := self._outlooks.pop(pool, None):
            self._expiries.pop(pool).cancel()
            if outlook.forecast:
                await self._ledger.in_turn(outlook.forecast.close)


def _serves(job_id: int, thorough: bool, event: int, asked_at: float, outlook: _Outlook) -> bool:
    if outlook.began >= asked_at and outlook.forecast:
        return True
    kept = max(_KEPT_FOR_COST * outlook.cost, _KEPT_IF_UNCHANGED_SECONDS if outlook.event >= event else 0)
    return asked_at - outlook.began < kept and outlook.covers(job_id, thorough)


def _latest(transaction: Transaction) -> tuple[int, int]:
    return event_log.latest(transaction), transaction.last_number("job")
