"""A saved history, indexed for the checker's rules. It imports nothing of Berth."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

FINAL = ("succeeded", "failed", "cancelled")
_FREE = {"preempted", "reservation_lost", "given_up"}


@dataclass
class Run:
    """What a cluster really ran."""

    job: str
    cluster: str
    node: str
    uid: str
    requests: dict
    start: float
    end: float = math.inf
    reason: str = "alive"
    told: str = "nothing"  # The ledger's reason. Only the ledger knows why Berth stopped a run.


@dataclass
class Attempt:
    """The runs that a gang's members have under one number."""

    recorded: list  # As the ledger has them.
    runs: list  # Those that really started.
    was_free: bool  # It costs no retry, even if a member failed as it was being stopped.

    @property
    def failed(self):
        return any(run.reason == "failed" for run in self.runs)


class Facts:
    def __init__(self, history):
        self.history = history
        self.jobs = {job["id"]: job for job in history["jobs"]}
        self.named = {job["name"]: job for job in history["jobs"]}
        self.asked = {
            entry["name"]: entry | {"user": submit["user"], "acknowledged": submit.get("acknowledged", math.inf)}
            for submit in history["submits"]
            for entry in submit["jobs"]
        }
        self.members = defaultdict(list)
        for job in history["jobs"]:
            if job["group"]:
                self.members[job["group"]].append(job)
        self.runs = {}  # By job, oldest first.
        started = {}
        for cluster, journal in history["journals"].items():
            for entry in journal:
                key = cluster, entry["uid"]
                if entry["event"] == "start":
                    run = Run(str(entry["job"]), cluster, entry["node"], entry["uid"], entry["requests"], entry["time"])
                    started[key] = run
                    self.runs.setdefault(run.job, []).append(run)
                elif run := started.get(key):
                    run.end, run.reason = entry["time"], entry["reason"]
        for runs in self.runs.values():
            runs.sort(key=lambda run: run.start)
        for job in history["jobs"]:
            for told in job["runs"]:
                if run := started.get((told["cluster"], told["uid"])):
                    run.told = told["reason"]
        self.real_runs = dict(self.runs)  # `runs` differs from these only in runs that were given up.
        self.given_up = list(_given_up(history))  # Each with its job's id and the operator's order.
        self.forfeited = {job_id for job_id, _, order in self.given_up if self.forfeits(self.jobs[job_id], order)}
        for _, told, _ in self.given_up:
            if (told["cluster"], told["uid"]) in started:
                self._end_at_the_give_up(told, started)
        for *_, last in self.runs.values():
            unstored = (last.reason, last.told) == ("completed", "results_not_stored")
            if unstored and self.met_a_full_disk("the store", last.end, self.jobs[last.job]["finished"]):
                last.reason = last.told
                self.forfeited.add(last.job)
        victims = set(history["victims"])
        self.gangs = {  # The attempts of each, oldest first.
            job["id"]: _attempts(self.members[job["id"]], started, victims)
            for job in history["jobs"]
            if self.asked.get(job["name"], {}).get("gang") and not job["group"]
        }

    def _end_at_the_give_up(self, told, started):
        """From then on Berth promises nothing of it but that it is stopped. One that starts later is left out."""
        real = started.pop(key := (told["cluster"], told["uid"]))
        runs = [run for run in self.runs.pop(real.job) if run is not real]
        if real.start < told["ended"]:
            started[key] = replace(real, end=min(real.end, told["ended"]), reason="given_up")
            runs = sorted([*runs, started[key]], key=lambda run: run.start)
        if runs:
            self.runs[real.job] = runs

    def forfeits(self, job, give_up):
        """Whether this give-up fails the job, in place of queueing it."""
        return give_up["fail"] or (self.request_of(job) or {}).get("at_most_once", False)

    def met_a_full_disk(self, node, since, until):
        disks = self.history.get("full_disks", ())
        return any(disk["of"] == node and since <= disk["until"] and disk["from"] <= until for disk in disks)

    def request_of(self, job):
        """Return what a client asked for, which for a member is its group. None if nobody did."""
        return self.asked.get(self.jobs.get(job["group"], job)["name"])

    def request_by_id(self, job_id):
        return self.request_of(self.jobs[job_id]) if job_id in self.jobs else None


def node_loads(history):
    """Yield each start with its cluster, and its node's use and capacity just after it."""
    for cluster, journal in history["journals"].items():
        used, live = defaultdict(Counter), {}
        for entry in journal:
            node = entry["node"]
            if entry["event"] == "start":
                live[entry["uid"]] = entry["requests"]
                used[node].update(entry["requests"])
                yield cluster, entry, used[node], history["nodes"][cluster].get(node, {})
            else:
                used[node].subtract(live.pop(entry["uid"], {}))


def covers(place, run):
    """Whether a cordon or a give-up is of the run's node, or of its whole cluster."""
    return place["cluster"] == run["cluster"] and place["node"] in ("", run["node"])


def _given_up(history):
    """Yield only the runs that an operator really gave up. No rule excuses any other that the ledger calls so."""
    for job in history["jobs"]:
        for told in (run for run in job["runs"] if run["reason"] == "given_up"):
            for order in reversed(history.get("give_ups", ())):
                if covers(order, told) and order["asked"] <= told["ended"] and told["recorded"] <= order["back"]:
                    yield job["id"], told, order
                    break


def _attempts(members, started, victims):
    attempts = []
    for number in range(max((len(member["runs"]) for member in members), default=0)):
        recorded = [member["runs"][number] for member in members if number < len(member["runs"])]
        runs = [started[key] for run in recorded if (key := (run["cluster"], run["uid"])) in started]
        was_free = any(run["reason"] in _FREE or run["uid"] in victims for run in recorded)
        attempts.append(Attempt(recorded, runs, was_free))
    return attempts
