"""The matching round, and the calls that change what the next one sees."""

import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from berth._errors import InvalidRequestError
from berth.matcher._autoscaler import Autoscaler, Snapshot, log
from berth.matcher._hosts import KnownHosts
from berth.matcher._inputs import Offer, Task
from berth.matcher._results import AssignedTask, Assignment, Result, describe_failure
from berth.matcher._scaling import ScaleDown, ScaleRule, ScaleUp
from berth.matcher._values import Quantity, check_name, check_seconds, invalid, read_amounts, read_attributes
from berth_core.errors import InputError
from berth_core.offers import matching
from berth_core.offers import offer_book as book
from berth_core.syntax.host_rules import parse_fitness


class Matcher:
    """Holds offers and assigns tasks to them. Only `schedule_once` and `assign` may not be called during a round."""

    def __init__(
        self,
        *,
        on_reject: Callable[[Offer], object] | None = None,
        on_scale: Callable[[ScaleUp | ScaleDown], object] | None = None,
        fitness: str | None = None,
        good_enough: float | None = None,
        offer_expiry: float = 120.0,
        max_offers_to_reject: int = 4,
        reject_all_expired: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`fitness` is written as in a job: `bin-pack`, `spread` or, with resources, `bin-pack(cpu, network)`."""
        if good_enough is not None and not 0 <= good_enough <= 1:
            raise invalid(f"good_enough is {good_enough}; give a score from 0 to 1")
        if not isinstance(max_offers_to_reject, int) or max_offers_to_reject < 0:
            raise invalid(f"max_offers_to_reject is {max_offers_to_reject!r}; give a whole number, 0 or more")
        try:
            self._fitness = None if fitness is None else parse_fitness(check_name("fitness", fitness))
        except InputError as error:
            raise invalid(str(error)) from None
        self._good_enough = good_enough
        self._on_reject = on_reject
        self._clock = clock
        self._offer_expiry = check_seconds("offer_expiry", offer_expiry)
        self._autoscaler = Autoscaler(on_scale, self._retire) if on_scale else None

        self._in_round = threading.Lock()
        self._state = threading.Lock()  # Guards the next three, and is held for a whole round.
        self._book = book.OfferBook(offer_expiry, None if reject_all_expired else max_offers_to_reject)
        self._held: dict[str, Offer] = {}
        self._hosts = KnownHosts(offer_expiry)

        self._inbox = threading.Lock()  # Guards the rest, and is only ever held for a moment.
        self._finished: set[tuple[str, str]] = set()
        self._calls: deque[Callable[[], list[book.Offer] | None]] = deque()
        self._caps: dict[str, dict[str, int]] = {}
        self._rules: dict[str, ScaleRule] = {}
        self._settings_changed = False

    def schedule_once(self, tasks: Iterable[Task], offers: Iterable[Offer] = ()) -> Result:
        """Assign tasks, in the order given, to these new offers and those still held.

        On InvalidRequestError nothing has changed.
        """
        result = self._round(by_id(tasks), list(offers))
        self._report_rejected(result.rejected)
        return result

    def assign(self, task: Task, host: str, attributes: Mapping[str, str] | None = None) -> None:
        """Report a launch. Give `attributes` for a host that has made no offer yet, as after a restart."""
        by_id([task])
        check_name("the host", host)
        known = None if attributes is None else read_attributes(f"host {host!r}", attributes)
        if self._in_round.locked():
            raise InvalidRequestError("a round is running; report launches between rounds", "ROUND_IN_PROGRESS")
        with self._state, self._inbox:
            running = self._hosts.running.setdefault(host, {})
            if task.id in running:  # Launched again, so a finish that is pending was the earlier launch's.
                self._finished.discard((task.id, host))
            running[task.id] = task._core
            if known is not None:
                self._hosts.attributes[host] = known

    def unassign(self, task_id: str, host: str) -> None:
        """Report a finish. Like the expire calls, it takes effect at the start of the next round."""
        finished = check_name("the id of a task", task_id), check_name("the host", host)
        with self._inbox:
            self._finished.add(finished)

    def expire_all_offers(self) -> None:
        self._later(self._book.expire_all)

    def expire_host_offers(self, host: str) -> None:
        self._later(partial(self._book.expire_host, check_name("the host", host)))

    def expire_vm_offers(self, vm_id: str) -> None:
        self._later(partial(self._book.expire_vm, check_name("the VM id", vm_id)))

    def expire_offer(self, offer_id: str) -> None:
        self._later(partial(self._book.expire_offer, check_name("the id of an offer", offer_id)))

    def disable_host(self, host: str, seconds: float) -> None:
        """Reject the host's offers, held and new, for this long from now. Its tasks still count."""
        until = self._clock() + check_seconds("the time to disable a host", seconds)
        self._later(partial(self._book.disable, check_name("the host", host), until))

    def enable_host(self, host: str) -> None:
        self._later(partial(self._book.enable, check_name("the host", host)))

    def set_group_caps(self, group: str, caps: Mapping[str, Quantity]) -> None:
        """Cap what a group's tasks use together, as in `{"cpu": 8, "memory": "32Gi"}`. Empty removes the caps."""
        amounts = read_amounts(f"group {group!r}", caps)
        with self._inbox:
            self._caps = {name: each for name, each in (self._caps | {group: amounts}).items() if each}
            self._settings_changed = True

    def set_scale_rule(self, rule: ScaleRule) -> None:
        """Add a rule, or replace the one of its name."""
        if self._autoscaler is None:
            raise invalid("this matcher has nowhere to send a rule's actions; make it with on_scale=...")
        with self._inbox:
            self._rules = self._rules | {rule.name: rule}
            self._settings_changed = True

    def remove_scale_rule(self, name: str) -> None:
        with self._inbox:
            self._rules = {other: rule for other, rule in self._rules.items() if other != name}

    def wait_for_autoscaler(self, timeout: float | None = None) -> bool:
        """Wait until the actions of past rounds are delivered, and say whether they are. For tests and shutdown."""
        return self._autoscaler is None or self._autoscaler.wait(timeout)

    def _later(self, call: Callable[[], list[book.Offer] | None]) -> None:
        with self._inbox:
            self._calls.append(call)

    def _has_news(self) -> bool:
        with self._inbox:
            return bool(self._finished or self._calls or self._settings_changed)

    def _round(self, tasks: Mapping[str, Task], offers: Sequence[Offer]) -> Result:
        if not self._in_round.acquire(blocking=False):
            raise InvalidRequestError("a round is running; run one at a time", "ROUND_IN_PROGRESS")
        try:
            with self._state:
                return self._steps(tasks, offers, self._clock())
        finally:
            self._in_round.release()

    def _steps(self, tasks: Mapping[str, Task], offers: Sequence[Offer], now: float) -> Result:
        new = new_offers(offers, self._held)
        with self._inbox:
            finished, calls, caps, rules = self._finished, self._calls, self._caps, self._rules
            self._finished, self._calls, self._settings_changed = set(), deque(), False
        for task_id, host in finished:
            self._hosts.unassign(task_id, host)
        rejected = [offer for call in calls for offer in call() or ()]
        rejected += self._book.reject_expired(now)

        self._held |= new
        stamped = [replace(offer._core, time=now) if offer.time is None else offer._core for offer in offers]
        rejected += self._book.add(stamped, now, checked=True)

        hosts = self._hosts.for_round(self._book.hosts)
        self._hosts.forget_quiet(self._book.hosts.keys(), self._book.disabled(now).keys(), now)
        waiting = [task._core for task in tasks.values()]
        matched = matching.match(waiting, hosts, fitness=self._fitness, caps=caps, good_enough=self._good_enough)
        assignments = {
            host: Assignment(
                tuple([AssignedTask(tasks[each.task.id], each.ports) for each in assigned]),
                self._release(self._book.use(host).offers),
            )
            for host, assigned in matched.assignments.items()
        }

        rejected += self._book.reject_expired(now)

        if self._autoscaler and rules:
            attributes, offered = dict(self._hosts.attributes), dict(self._book.hosts)
            busy = self._hosts.running.keys() | assignments.keys()
            self._autoscaler.start(Snapshot(now, rules, attributes, offered, busy, matched.failures))

        failures = {each.task.id: describe_failure(tasks[each.task.id], each) for each in matched.failures}
        return Result(assignments, failures, self._release(rejected))

    def _release(self, offers: Iterable[book.Offer]) -> tuple[Offer, ...]:
        return tuple([self._held.pop(offer.id) for offer in offers])

    def _release_all(self) -> tuple[Offer, ...]:
        with self._state:
            return self._release(self._book.expire_all())

    def _report_rejected(self, offers: Iterable[Offer]) -> None:
        if self._on_reject is None:
            return
        for offer in offers:
            try:
                self._on_reject(offer)
            except Exception:  # Raising would lose the other offers, and the round's assignments.
                log.exception("on_reject failed for offer %r", offer.id)

    def _retire(self, hosts: Sequence[str], cooldown: float) -> tuple[str, ...]:
        """Later rounds may have used these hosts since they were seen idle, so look again, between two rounds."""
        with self._state:
            idle = tuple(host for host in hosts if host in self._book.hosts and host not in self._hosts.running)
            until = self._clock() + max(cooldown, self._offer_expiry)
            for host in idle:
                self._later(partial(self._book.disable, host, until))
            return idle


def by_id(tasks: Iterable[Task], queued: Container[str] = ()) -> dict[str, Task]:
    found: dict[str, Task] = {}
    for task in tasks:
        if not isinstance(task, Task):
            raise invalid(f"{task!r} is not a task; pass a berth.matcher.Task")
        if task.id in found or task.id in queued:
            raise InvalidRequestError(f"two tasks have the id {task.id!r}; give each its own", "DUPLICATE_TASK")
        found[task.id] = task
    return found


def new_offers(offers: Iterable[Offer], held: Container[str]) -> dict[str, Offer]:
    found: dict[str, Offer] = {}
    for offer in offers:
        if not isinstance(offer, Offer):
            raise invalid(f"{offer!r} is not an offer; pass a berth.matcher.Offer")
        if offer.id in found or offer.id in held:
            message = f"offer {offer.id!r} was passed already, and is neither used nor rejected; pass each offer once"
            raise InvalidRequestError(message, "DUPLICATE_OFFER")
        found[offer.id] = offer
    return found
