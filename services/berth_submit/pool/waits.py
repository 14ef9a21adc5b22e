"""Traces the attempts of a pool's traced jobs, and notes what each job waits for in between."""

import time
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from berth_api.v1 import attempt_pb2
from berth_core.queue.backoff import KeyState, Outcome
from berth_runtime.telemetry.tracing import JobSpans, Tracer, on_trial
from berth_submit.pool.queue_cache import QueueCache

ATTEMPTS_SHOWN = 3  # In each wait, besides the one that ends it.
TURN, HELD, BACKOFF = "its turn", "release", "backoff"
_ROOM, _QUOTA, _POOL = "room", "quota", "its pool to resume"
_MOST_STRETCHES = 12
_LOOKS_AT_ONCE = 500
_FIRST_LOOK_SECONDS = 1.0
# An outcome in plain words, and what the job waits for after it.
_WORDS = {
    Outcome.LEFT_QUEUE: ("left the queue", BACKOFF),
    Outcome.NO_ROOM: ("no room", _ROOM),
    Outcome.CROWDED: ("no room in the sample", _ROOM),
    Outcome.CONFLICT: ("conflict", BACKOFF),
    Outcome.BACK_OFF: ("put off", BACKOFF),
}


class Stretch(NamedTuple):
    """A part of a wait. It lasts until the next begins."""

    since: float
    cause: str
    reason: str = ""


@dataclass(slots=True)
class Wait:
    """One stay of a job or a gang in the queue."""

    stretches: list[Stretch]
    saw_arrival: bool  # If not, it was waiting when this process took the pool.
    attempts: int = 0
    is_over: bool = False
    # Of the attempts that got no spans:
    outcomes: Counter[str] = field(default_factory=Counter)
    times: tuple[float, float] = (0.0, 0.0)
    reason: str = ""

    def note(self, now: float, cause: str, reason: str = "") -> None:
        last = self.stretches[-1]
        if last.cause == cause or (last.cause == TURN and now - last.since < _FIRST_LOOK_SECONDS):
            self.stretches[-1] = Stretch(last.since, cause, reason or last.reason)
        elif len(self.stretches) < _MOST_STRETCHES:
            self.stretches.append(Stretch(now, cause, reason))
        else:
            self.stretches[-1] = Stretch(last.since, "several things in turn")


class Waits:
    def __init__(self, tracer: Tracer, queue_cache: QueueCache) -> None:
        self._tracer = tracer
        self._cache = queue_cache
        self._waits: dict[int, list[Wait]] = {}  # Those that are not in the trace yet, oldest first.
        self._to_look_at: OrderedDict[int, Wait] = OrderedDict()
        self.arrivals: dict[int, float] = {}  # For the narrator to take.
        if tracer.enabled:
            queue_cache.on_traced = self._arrive

    def _arrive(self, job_id: int, now: float = 0.0) -> Wait:
        waits, now = self._waits.setdefault(job_id, []), now or time.time()
        if not waits or waits[-1].is_over:
            cause = BACKOFF if self._cache.queue.not_before.get(job_id, 0.0) > time.monotonic() else TURN
            waits.append(Wait([Stretch(now, cause)], self._cache.is_loaded))
        self._to_look_at[job_id] = waits[-1]
        self.arrivals.setdefault(job_id, now)
        return waits[-1]

    def take(self, job_id: int, until: float) -> Wait | None:
        """Remove the job's wait that ended then. There is none if another process saw it."""
        waits = self._waits.get(job_id, [])
        found = waits.pop(0) if waits and (waits[0].is_over or waits[0].stretches[0].since <= until) else None
        if found:
            found.is_over = True
        if not waits:
            self._waits.pop(job_id, None)
        return found

    def forget(self, job_id: int, until: float) -> None:
        while self.take(job_id, until):
            pass

    def start_attempts(self, units: Mapping[int, int], batch_size: int, now: float) -> JobSpans:
        """`units` has each traced job or gang, by the job that carries its trace."""
        parents, numbers = {}, {}
        for job_id, unit in units.items():
            if self._tracer.enabled:  # Numbered now, since the wait may be told before word of its last attempt comes.
                wait = self._arrive(unit, now)
                wait.attempts = numbers[job_id] = wait.attempts + 1
            parent = self._cache.traceparents[unit]
            parents[job_id] = on_trial(parent) if numbers.get(job_id, 0) > ATTEMPTS_SHOWN else parent
        attributes = {"berth.pool": self._cache.pool.name, "berth.batch_size": batch_size}
        spans = self._tracer.start("attempt", parents, attributes, new_trial=True)
        for job_id, number in numbers.items():
            spans.set(job_id, {"berth.attempt": number})
        return spans

    def end_attempts(
        self, spans: JobSpans, message: attempt_pb2.Outcome, gang_of: Mapping[int, int], sent_at: float
    ) -> None:
        kind, now = Outcome(message.kind), time.time()
        for job_id in spans.traceparents.keys() & set(message.job_ids):
            note = message.notes.get(job_id) or attempt_pb2.AttemptNote()
            words, cause = _WORDS[kind]
            words, reason = note.outcome or words, note.reason or message.setback.message
            waits = self._waits.get(gang_of.get(job_id, job_id))
            # A run may have ended, and the next wait begun, before word of its attempt comes.
            wait = next((each for each in reversed(waits or ()) if each.stretches[0].since <= sent_at), None)
            attributes = {"berth.job.id": str(job_id), "berth.outcome": kind.name.lower()}
            spans.set(job_id, attributes | ({"berth.reason": reason} if reason else {}), f"attempt: {words}")
            spans.end(
                None, [job_id], error=reason if message.HasField("setback") or words.startswith("refused") else ""
            )
            if note.final_traceparent:
                self._tracer.keep(note.final_traceparent)
                if wait:
                    wait.is_over = True
            elif wait:
                wait.note(now, cause, reason)
                if spans.traceparents[job_id].endswith("0"):
                    wait.outcomes[words] += 1
                    wait.times, wait.reason = (wait.times[0] or sent_at, now), reason or wait.reason

    def look(self) -> None:
        """Note what keeps jobs from being tried. They take turns, so a long queue costs no more than a short one."""
        now = time.time()
        for _ in range(min(len(self._to_look_at), _LOOKS_AT_ONCE)):
            job_id, wait = self._to_look_at.popitem(last=False)
            if not wait.is_over and job_id in self._waits:
                self._to_look_at[job_id] = wait
                if cause := self._cause(job_id, wait):
                    wait.note(now, *cause)

    def _cause(self, job_id: int, wait: Wait) -> tuple[str, str] | None:
        queue = self._cache.queue
        if (entry := queue.ranking.waiting.get(job_id)) is None:
            return None if job_id in queue.ranking.running else (HELD, "")
        if job_id in queue.not_before:
            return BACKOFF, ""
        if not self._cache.active:
            return _POOL, ""
        account = entry.claim.account
        if account.quota and (excess := queue.ranking.excess(entry, account.waiting.before(entry))):
            return _QUOTA, f"it does not fit {account.user}'s quota of {excess.resource}"
        if entry.claim.key_queue.state is KeyState.PARKED:
            return _ROOM, ""
        if queue.over_pool_quota:
            return _QUOTA, "the pool's quota is used up"
        return None if wait.attempts and wait.stretches[-1].cause in (_ROOM, BACKOFF) else (TURN, "")
