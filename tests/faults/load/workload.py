"""Who shares the fleet of a chaos run, and what they ask for."""

import json
from typing import NamedTuple

from berth_api.v1 import job_pb2
from tests.faults.rules.device_rules import GPU, SHARE, WHOLE

GIB = 2**30
SQUATTER, HOARDER = "batch", "intern"
_USERS = {"team-a": 3, "team-b": 3, "vision": 3, SQUATTER: 1}  # With how often each sends a request.
PLAIN_SIZES = [
    {"cpu": 500, "memory": GIB},
    {"cpu": 1000, "memory": GIB},
    {"cpu": 1000, "memory": 6 * GIB},
    {"cpu": 3000, "memory": 2 * GIB},
    {"cpu": 2000, "memory": 2 * GIB, GPU: 2},
]
SIZES = [
    *PLAIN_SIZES,
    {"cpu": 500, "memory": GIB, GPU: 1},
    *({"cpu": 500, "memory": GIB, SHARE: thousandths} for thousandths in (250, 300, 500, 700)),
]
_TIME_LIMITS = [60, 0, 600, 7200]


def quotas(nodes):
    """Return them by user, and the pool's under "". Only the hoarder's is sure to bind on a slow machine."""
    return {
        "team-a": {"count": 2 * nodes},
        "team-b": {"cpu": 3000 * nodes},
        SQUATTER: {GPU: 4 * nodes},
        HOARDER: {"count": 3},
        "default": {"memory": 10 * GIB * nodes, GPU: 2 * nodes},
        "": {"count": 5 * nodes},
    }


def shares(nodes):
    """Any job of the squatter is far over its share. The others pass theirs before they reach their quotas."""
    cpu = {"team-a": 1500 * nodes, "team-b": 2000 * nodes, "default": 4000 * nodes, SQUATTER: 50}
    return {user: {"cpu": amount} for user, amount in cpu.items()}


def quantities(amounts):
    written = {resource: f"{amount}m" if resource == "cpu" else str(amount) for resource, amount in amounts.items()}
    if SHARE in written:
        written[GPU] = str(int(written.pop(SHARE)) / WHOLE)
    return written


class NoAnswerError(Exception):
    """A call was refused, or kept failing."""


class Order(NamedTuple):
    """A job or a group: as the history notes it, and as it is sent."""

    entry: dict
    message: job_pb2.JobSpec | job_pb2.Manifest


def order(name, *, size=SIZES[1], retries=0, members=0, gang=False, priority=50, time_limit=0, pool="", **script):
    """Without `seconds`, the job runs until it is stopped."""
    template = job_pb2.JobTemplate(
        command=["work"],
        requests=quantities(size),
        annotations=_script(**script),
        retries=retries,
        priority=priority,
        time_limit_seconds=time_limit,
        pool=pool,
    )
    parallelism = 0 if gang else (members + 1) // 2
    group = job_pb2.GroupSpec(completions=members, parallelism=parallelism, gang=gang) if members else None
    entry = {"name": name, "requests": size, "retries": retries, "members": members, "gang": gang}
    return Order(
        entry | {"time_limit": time_limit, "pool": pool}, job_pb2.JobSpec(name=name, template=template, group=group)
    )


def _script(seconds=None, exit_code=0, stop_seconds=0):
    script = {"duration": seconds, "exit-code": exit_code, "stop-seconds": stop_seconds}
    return {f"simulated.berth/{key}": str(value) for key, value in script.items() if value}


def _gang_with_a_failing_member(plan, name, sizes):
    """The others never end by themselves, so Berth has to stop them."""
    size, members, retries = plan.choice(sizes), plan.choice([2, 3, 4]), plan.choice([0, 1])
    failing, pods = plan.randrange(members), []
    marks = {"berth/gang": name, "berth/gang-size": str(members), "berth/retries": str(retries)}
    limits = quantities(size)
    if SHARE in size:
        marks[SHARE] = limits.pop(GPU)
    for rank in range(members):
        script = _script(0.3, exit_code=1) if rank == failing else _script(stop_seconds=plan.choice([0, 0.5]))
        container = {"name": "main", "command": ["work"], "resources": {"limits": limits}}
        metadata = {"name": f"{name}-{rank}", "annotations": marks | script}
        spec = {"restartPolicy": "Never", "containers": [container]}
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    content = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}).encode()
    entry = {"name": name, "requests": size, "retries": retries, "members": members, "gang": True}
    return Order(entry, job_pb2.Manifest(filename=f"{name}.json", content=content))


def draw_request(plan, request_id, sizes=SIZES, bulk=1):
    """Return a user, some orders, and the positions of those to cancel."""
    (user,) = plan.choices(list(_USERS), list(_USERS.values()))
    orders, doomed = [], []
    for position in range(plan.choice([1, 4 * bulk, 16 * bulk, 32 * bulk])):
        script = {"size": plan.choice(sizes), "seconds": plan.choice([0.05, 0.3, 1])}
        if plan.random() < 0.1:
            script |= {"exit_code": 1, "retries": plan.choice([0, 1, 2])}
        if (kind := plan.random()) < 0.02:
            script["members"] = plan.choice([3, 10])
        elif kind < 0.05:
            script |= {"members": plan.choice([2, 3, 4]), "gang": True}
        if plan.random() < 0.12:
            doomed.append(position)
            script["priority"] = 90  # Or nearly every cancel would find its job still queued.
            script |= plan.choice([{}, {"seconds": None}, {"seconds": None, "stop_seconds": 0.5}])
        if script["seconds"]:  # No run reaches its limit, but some jobs may borrow held room and some may not.
            script["time_limit"] = _TIME_LIMITS[position % len(_TIME_LIMITS)]
        orders.append(order(f"{request_id}-j{position}", **script))
    if plan.random() < 0.15:
        orders.append(_gang_with_a_failing_member(plan, f"{request_id}-gang", sizes))  # Last, like its id.
    return user, orders, doomed


class Pipeline:
    """Stages that wait for earlier ones, sent in two submissions. The second names the jobs of the first by id."""

    def __init__(self, plan, name):
        self._plan, self._name, self._stages = plan, name, []
        self.user = plan.choice([user for user in _USERS if user != SQUATTER])
        self.ids = {}  # By name, of what has been acknowledged.
        self.doomed, self.maimed = [], []  # The names of stages to cancel, and of sweeps to cancel one member of.

    def opening(self):
        """Each kind of condition is met once, and each that can be ruled out is."""
        sweep, flop = self._stage(members=3), self._stage(exit_code=1)
        maimed = self._stage(members=3, seconds=1)
        self.maimed.append(maimed)
        self._stage(("each", [sweep]), members=3)
        self._stage(("each", [maimed]), members=3)
        self._stage(("success", [sweep]), members=2, gang=True)
        self._stage(("failure", [sweep, flop]))
        self._stage(("failure", [sweep]))
        self._stage(("any", [self._stage(("success", [sweep, flop]))]))
        return list(self._stages)

    def sequel(self):
        plan, first = self._plan, len(self._stages)
        for _ in range(5):
            script = dict(plan.choice([{}, {}, {"members": 3}, {"members": 2, "gang": True}]))
            earlier = [stage.entry for stage in self._stages]
            kinds = plan.choices(["success", "failure", "any"], [2, 1, 3], k=plan.choice([1, 1, 2]))
            after = [(kind, [each["name"] for each in plan.sample(earlier, plan.choice([1, 2]))]) for kind in kinds]
            if script.get("members") == 3 and plan.random() < 0.6:
                after[0] = "each", [plan.choice([each["name"] for each in earlier if each["members"] == 3])]
            if plan.random() < 0.2:
                script["exit_code"] = 1
            name = self._stage(*after, **script)
            if plan.random() < 0.15:
                self.doomed.append(name)
        return self._stages[first:]

    def _stage(self, *after, **script):
        name = f"{self._name}-j{len(self._stages)}"
        stage = order(name, **{"size": self._plan.choice(SIZES[:2]), "seconds": 0.1} | script)
        stage.entry["after"] = after
        for kind, names in after:
            jobs = [self.ids.get(each, each) for each in names]
            stage.message.dependencies.add(kind=f"DEPENDENCY_KIND_{kind.upper()}", jobs=jobs)
        self._stages.append(stage)
        return name


def hoard(request_id, sizes):
    """Return a gang and some jobs, which together are three times the hoarder's quota."""
    gang = order(f"{request_id}-g", size=sizes[-2], members=2, gang=True, seconds=0.5, time_limit=600)
    return [gang, *(order(f"{request_id}-j{number}", seconds=0.5) for number in range(7))]
