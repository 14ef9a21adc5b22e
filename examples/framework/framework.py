"""A small framework on `berth.matcher`: it runs shell commands on two pretend hosts, each with a port of its own.

    python examples/framework/framework.py 'echo one on $HOST:$PORT' 'echo two on $HOST:$PORT'

`Host` stands for your resource manager. It offers what is free, and takes back what is rejected or left over.
"""

import itertools
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future

from berth.matcher import AssignedTask, BalancedHostAttr, Matcher, Offer, Result, SchedulingService, Task

CPUS_PER_HOST = 2
offer_ids = itertools.count()


class Host:
    def __init__(self, name: str, zone: str, first_port: int) -> None:
        self.name, self.zone = name, zone
        self.ports = range(first_port, first_port + CPUS_PER_HOST)

    def offer(self, cpu: float, ports: Iterable[int]) -> Offer:
        ranges = [(port, port) for port in ports]
        return Offer(f"offer-{next(offer_ids)}", self.name, cpu=cpu, ports=ranges, attributes={"zone": self.zone})


class Framework:
    def __init__(self, hosts: list[Host], commands: list[str]) -> None:
        self.hosts = {host.name: host for host in hosts}
        self.commands = {f"task-{number}": command for number, command in enumerate(commands, 1)}
        self.exit_codes: dict[str, Future[int]] = {task_id: Future() for task_id in self.commands}
        self.stopping = False
        self.matcher = Matcher(fitness="bin-pack(cpu)", on_reject=self.offer_again)
        self.service = SchedulingService(self.matcher, self.launch)

    def run(self) -> list[int]:
        with self.service:
            self.service.add_offers(host.offer(CPUS_PER_HOST, host.ports) for host in self.hosts.values())
            spread = [BalancedHostAttr("commands", attribute="zone")]
            self.service.queue_tasks(Task(task_id, cpu=1, ports=1, soft=spread) for task_id in self.commands)
            try:
                return [code.result() for code in self.exit_codes.values()]
            finally:
                self.stopping = True

    def offer_again(self, offer: Offer) -> None:
        if not self.stopping:
            self.service.add_offers([self.hosts[offer.host].offer(float(offer.cpu), ports_of([offer]))])

    def launch(self, result: Result) -> None:
        for name, assignment in result.assignments.items():
            host = self.hosts[name]
            # An assignment uses up all of a host's offers, so what the tasks leave has to be offered again.
            cpu = sum(float(offer.cpu) for offer in assignment.offers) - len(assignment.tasks)
            ports = ports_of(assignment.offers) - {port for each in assignment.tasks for port in each.ports}
            if cpu:
                self.service.add_offers([host.offer(cpu, ports)])
            for assigned in assignment.tasks:
                threading.Thread(target=self.execute, args=(assigned, host)).start()

    def execute(self, assigned: AssignedTask, host: Host) -> None:
        task_id = assigned.task.id
        env = os.environ | {"HOST": host.name, "PORT": str(assigned.ports[0])}
        code = subprocess.run(self.commands[task_id], shell=True, env=env).returncode
        self.matcher.unassign(task_id, host.name)
        self.service.add_offers([host.offer(1, assigned.ports)])
        self.exit_codes[task_id].set_result(code)


def ports_of(offers: Iterable[Offer]) -> set[int]:
    return {port for offer in offers for first, last in offer.ports for port in range(first, last + 1)}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("Give one or more shell commands, such as 'echo $HOST:$PORT'.")
    codes = Framework([Host("east-1", "east", 31000), Host("west-1", "west", 31100)], sys.argv[1:]).run()
    print(f"{codes.count(0)} of {len(codes)} commands succeeded")
    sys.exit(any(codes))
