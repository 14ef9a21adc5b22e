"""What the agent does for a pod with files, in states that a real kubelet shows too briefly or too seldom to test."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from berth_connectors.kubernetes.client.objects import FETCHER, FILES, WAITER, decode_pod
from berth_connectors.kubernetes.files import errand
from berth_connectors.kubernetes.pods.file_containers import FileContainers
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.kubernetes.runs.statuses import OUT_OF_TIME, PLACED
from berth_core.errors import UnavailableError
from berth_core.jobspec.files import FileSettings
from berth_runtime.tasks import Background
from tests.support.connector_contract import until

RUNNING, DONE = {"state": {"running": {}}}, {"state": {"terminated": {"exitCode": 0}}}


def pod(fetcher, main=None, time_limit=0):
    marks = {FILES: json.dumps({"timeLimit": time_limit, "sameUser": True}), "berth/checkpoint": "true"}
    spec = {"initContainers": [{"name": FETCHER}], "containers": [{"name": "main"}, {"name": WAITER}]}
    status = {"initContainerStatuses": [{"name": FETCHER, **fetcher}]}
    status["containerStatuses"] = [{"name": "main", **(main or {})}]
    metadata = {"name": "a", "uid": "a", "annotations": marks}
    return decode_pod(json.dumps({"metadata": metadata, "spec": spec, "status": status}).encode())


class Agent:
    """Every delivery fails, as it does once the fetcher has exited."""

    def __init__(self, first_pod, monkeypatch):
        self.did, self.found, self.background = [], {}, Background()
        self.api = SimpleNamespace(cluster_time=lambda: 1010.0)
        self.run = Run(first_pod, 1, "node", None, PLACED)
        monkeypatch.setattr(errand, "Pipe", lambda *_: SimpleNamespace(tell=self._note))
        monkeypatch.setattr(errand, "_GIVE_UP_SECONDS", 0)
        (trusted := asyncio.Event()).set()
        self.errand = errand.Errand(self.run, self, self, self, trusted)

    def show_note(self, run, note):
        run.note = note

    async def deliver(self, *_, **__):
        await self._note("deliver")
        raise UnavailableError("container not found")

    async def stop(self, run, cause):
        await self._note(cause)

    take_down = stop

    async def _note(self, what):
        self.did.append(what)


def test_a_job_that_began_behind_a_restarted_agents_back_is_left_to_run(monkeypatch):
    async def play():
        agent = Agent(pod(RUNNING), monkeypatch)
        await until(lambda: agent.run.note)
        agent.run.pod = pod(DONE, RUNNING)
        agent.errand.see()
        await until(lambda: not agent.run.note)
        assert set(agent.did) == {"deliver"}

    asyncio.run(play())


def test_a_fetcher_that_runs_again_after_a_reboot_is_let_go_and_given_nothing(monkeypatch):
    async def play():
        agent = Agent(pod(RUNNING, {"lastState": {"terminated": {"exitCode": 255}}}), monkeypatch)
        await until(lambda: agent.did)
        assert agent.did == ["done"]

    asyncio.run(play())


def test_a_job_whose_image_never_comes_meets_its_time_limit(monkeypatch):
    async def play():
        agent = Agent(pod(DONE, time_limit=1), monkeypatch)
        await until(lambda: agent.did)
        assert agent.did == [OUT_OF_TIME]

    asyncio.run(play())


@pytest.mark.parametrize(("time_limit", "did"), [(5, [OUT_OF_TIME]), (600, [])])
def test_a_restarted_agent_counts_a_time_limit_by_the_clusters_clock_and_not_its_own(monkeypatch, time_limit, did):
    async def play():
        ten_seconds_ago = {"state": {"running": {"startedAt": "1970-01-01T00:16:40Z"}}}
        agent = Agent(pod(DONE, ten_seconds_ago, time_limit), monkeypatch)
        for _ in range(50):
            await asyncio.sleep(0)
        assert agent.did == did

    asyncio.run(play())


@pytest.mark.parametrize(("policy", "delay"), [("Never", 65), ("OnFailure", None)])
def test_the_probe_for_a_time_limit_replaces_an_earlier_runs_and_not_the_users(policy, delay):
    own = {"exec": {"command": ["true"]}}
    spec = {"containers": [{"name": "a"}, {"name": "b", "livenessProbe": own}], "restartPolicy": policy}
    for seconds in (10, 60):
        FileContainers(spec | {"activeDeadlineSeconds": seconds}, FileSettings(checkpoint=True), "image")
    first, second = (each.get("livenessProbe", {}) for each in spec["containers"])
    assert (first.get("initialDelaySeconds"), second) == (delay, own)
