"""What the matcher remembers of hosts between their offers: their tasks and their attributes."""

from collections.abc import Mapping, Set

from berth_core.offers import matching
from berth_core.offers.offer_book import HostOffers


class KnownHosts:
    def __init__(self, memory_seconds: float) -> None:
        self.running: dict[str, dict[str, matching.Task]] = {}  # Only hosts that have a task.
        self.attributes: dict[str, Mapping[str, str]] = {}
        self._memory_seconds = memory_seconds
        self._quiet_since: dict[str, float] = {}

    def unassign(self, task_id: str, host: str) -> None:
        if (tasks := self.running.get(host)) and tasks.pop(task_id, None) and not tasks:
            del self.running[host]

    def for_round(self, offered: Mapping[str, HostOffers]) -> list[matching.Host]:
        hosts = []
        for name, held in offered.items():
            self.attributes[name] = held.attributes
            tasks = tuple(self.running[name].values()) if name in self.running else ()
            hosts.append(matching.Host(name, held.amounts, held.ports, held.attributes, tasks))
        for name in self.running.keys() - offered.keys():
            hosts.append(matching.Host(name, None, (), self.attributes.get(name, {}), (*self.running[name].values(),)))
        return hosts

    def forget_quiet(self, offering: Set[str], disabled: Set[str], now: float) -> None:
        """Forget the hosts that have long had no offer and no task, unless they are disabled."""
        quiet = self.attributes.keys() - offering - self.running.keys()
        self._quiet_since = {name: self._quiet_since.get(name, now) for name in quiet}
        for name, since in self._quiet_since.items():
            if now - since > self._memory_seconds and name not in disabled:
                del self.attributes[name]
