"""What every connector must do. To join, write a Driver and subclass ConnectorContract with a `driver` fixture."""

import asyncio
import functools
import itertools
import json
import secrets
import time
from abc import ABC, abstractmethod

import pytest
import uvloop

from berth_connectors.interface import FoundRun, GangPlace, Launch, Refusal, RefusalKind, RunTemplate
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, WHOLE_GPU, Ability, EndReason, Phase, Rules, Shape

SMALL = Shape((("cpu", 10), ("memory", 2**20), ("pods", 1)))
PATIENCE_SECONDS = 60


def gpu_shape(thousandths):
    if thousandths == WHOLE_GPU:
        return Shape(tuple(sorted((*SMALL.requests, (GPU, 1)))))
    return Shape(tuple(sorted((*SMALL.requests, (GPU_SHARE, thousandths)))), Rules(needs=(Ability.GPU_SHARES,)))


async def until(condition, interval=0.005):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (result := condition()):
            await asyncio.sleep(interval)
    return result


def with_open_driver(test):
    """Run an async test on the services' event loop, with its driver open, and leave nothing running."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        async def scenario():
            driver = kwargs["driver"]
            await driver.open()
            try:
                await test(*args, **kwargs)
            finally:
                await driver.clean_up()

        uvloop.run(scenario())

    return run


class Driver(ABC):
    """Plays the agent: opens a connector, and remembers what it returns and tells."""

    def __init__(self):
        self.connector = None
        self.uids = []
        self._job_ids = itertools.count(1)

    @abstractmethod
    def make_connector(self):
        """Return a new connector on the same cluster and state."""

    @abstractmethod
    def pod(self, exit_code=None, **spec):
        """Return a pod that soon exits with this code, or with None runs until it is stopped."""

    @abstractmethod
    def times_started(self, uid):
        """Count the starts of a run that has ended, by evidence that does not come from the connector's answers."""

    @abstractmethod
    async def index_seen(self, uid):
        """Return the index that an ended run of `index_pod` was given, or None."""

    @abstractmethod
    async def place_seen(self, uid):
        """Return the rank and the size that an ended run of `member_pod` was given."""

    @abstractmethod
    def slow_stopping_pod(self, seconds, grace):
        """Return a pod that, once asked to stop, takes this long to exit with 0."""

    async def await_readiness(self, uid):
        """Wait until a run of `slow_stopping_pod` can take the request."""
        await self.reach(uid, Phase.RUNNING)

    def index_pod(self):
        return self.pod(0)

    def member_pod(self):
        return self.pod(0)

    async def open(self):
        self.nodes, self.found, self.statuses = {}, {}, {}
        connector = self.make_connector()
        await connector.open(self)
        self.connector = connector

    async def close(self):
        if self.connector:
            await self.connector.close()
            self.connector = None

    async def restart(self):
        await self.close()
        await self.open()

    async def clean_up(self):
        if self.connector:
            await self.call("stop", *self.uids)
            await until(lambda: all(self.statuses[uid].phase >= Phase.ENDED for uid in self.uids))
        await self.close()

    def launch(self, pod, shape=SMALL, node=None, index=-1, slot=NO_SLOT):
        job_id = next(self._job_ids)
        template = RunTemplate(shape, json.dumps(pod).encode(), "vision")
        node = node or next(iter(self.nodes))
        return Launch(secrets.token_hex(8), job_id, f"job-{job_id}", node, template, index, gpu_slot=slot)

    async def create(self, pod, **options):
        (result,) = await self.connector.create([self.launch(pod, **options)])
        if isinstance(result, str):
            self.uids.append(result)
        return result

    async def create_gang(self, *pods):
        gang_id = next(self._job_ids)
        launches = [
            self.launch(pod)._replace(gang=GangPlace(gang_id, rank, len(pods))) for rank, pod in enumerate(pods)
        ]
        results = await self.connector.create(launches)
        uids = [result for result in results if isinstance(result, str)]
        self.uids += uids
        if isinstance(results[0], Refusal) and results[0].message.endswith("of the host is in use"):
            await self.call("abort", *uids)  # Another program had the port that was drawn, and Commit would try again.
            return await self.create_gang(*pods)
        return results

    async def call(self, method, *uids):
        statuses = await getattr(self.connector, method)(uids)
        self.runs_changed(dict(zip(uids, statuses, strict=True)))
        return statuses

    async def phases(self, method, *uids):
        return [status.phase for status in await self.call(method, *uids)]

    async def run(self, pod, **options):
        uid = await self.create(pod, **options)
        await self.call("start", uid)
        return uid

    async def reach(self, uid, phase=Phase.ENDED):
        await until(lambda: uid in self.statuses and self.statuses[uid].phase >= phase)
        return self.statuses[uid]

    async def log(self, uid, offset=0, follow=False):
        return b"".join([piece async for piece in self.connector.read_log(uid, offset, follow)])

    def nodes_changed(self, nodes):
        self.nodes.update({node.name: node for node in nodes})

    def nodes_removed(self, names):
        for name in names:
            del self.nodes[name]

    def runs_found(self, runs):
        self.found.update({run.uid: run for run in runs})
        self.runs_changed({run.uid: run.status for run in runs})

    def runs_changed(self, statuses):
        for uid, status in statuses.items():
            if uid not in self.statuses or status.phase >= self.statuses[uid].phase:
                self.statuses[uid] = status

    def residents_changed(self, residents):
        return None

    def residents_removed(self, keys):
        return None

    def staleness_changed(self, reason):
        return None


class ProcessDriver(Driver):
    """For a cluster that really runs the command."""

    def index_pod(self):
        pod = self.pod(0)
        script = 'echo "${JOB_COMPLETION_INDEX-none}" "$0" "$LATER"'
        pod["spec"]["containers"][0] |= {
            "command": ["sh", "-c", script],
            "args": ["$(JOB_COMPLETION_INDEX)"],
            "env": [{"name": "LATER", "value": "$(JOB_COMPLETION_INDEX)"}],
        }
        return pod

    async def index_seen(self, uid):
        variable, *expanded = (await self.log(uid, follow=True)).decode().split()
        assert expanded == ["$(JOB_COMPLETION_INDEX)" if variable == "none" else variable] * 2
        return None if variable == "none" else int(variable)

    def script_pod(self, script, env=None, **spec):
        pod = self.pod(0, **spec)
        variables = [{"name": name, "value": value} for name, value in (env or {}).items()]
        pod["spec"]["containers"][0] |= {"command": ["sh", "-c", script], "args": [], "env": variables}
        return pod

    def member_pod(self, **env):
        return self.script_pod("echo $BERTH_RANK $BERTH_GANG_SIZE $BERTH_GANG_ADDRESS $MASTER_ADDR $MASTER_PORT", env)

    async def words(self, uid):
        await self.reach(uid)
        return (await self.log(uid, follow=True)).decode().split()

    async def place_seen(self, uid):
        return tuple(map(int, (await self.words(uid))[:2]))

    def slow_stopping_pod(self, seconds, grace):
        script = f"trap 'sleep {seconds}; exit 0' TERM; echo ready; sleep 300 & wait"
        return self.script_pod(script, terminationGracePeriodSeconds=grace)

    async def await_readiness(self, uid):
        await self.reach(uid, Phase.RUNNING)
        async with asyncio.timeout(PATIENCE_SECONDS):
            while b"ready" not in await self.log(uid):
                await asyncio.sleep(0.02)


class ConnectorContract:
    @with_open_driver
    async def test_open_tells_nodes_and_a_lasting_store_id(self, driver):
        store_id = driver.connector.store_id
        await driver.restart()
        assert driver.connector.store_id == store_id != ""
        assert driver.nodes
        for node in driver.nodes.values():
            assert min(node.capacity[resource] for resource in ("cpu", "memory", "pods")) > 0
            assert node.labels["kubernetes.io/hostname"]
            assert node.abilities <= driver.connector.abilities

    @pytest.mark.parametrize(("code", "reason"), [(0, EndReason.COMPLETED), (3, EndReason.FAILED)])
    @with_open_driver
    async def test_a_run_ends_with_its_exit_code(self, driver, code, reason):
        status = await driver.reach(await driver.run(driver.pod(code)))
        assert (status.phase, status.reason, status.exit_code) == (Phase.ENDED, reason, code)
        assert 0 < status.started_at <= status.ended_at

    @with_open_driver
    async def test_a_batch_is_answered_in_order(self, driver):
        uids = await driver.connector.create([driver.launch(driver.pod(code)) for code in range(4)])
        await driver.call("abort", uids[1])
        phases = await driver.phases("start", *uids)
        assert [phase is Phase.GONE for phase in phases] == [False, True, False, False]
        assert [(await driver.reach(uid)).exit_code for uid in uids] == [0, None, 2, 3]

    @with_open_driver
    async def test_a_run_gets_its_own_index_even_after_a_restart(self, driver):
        uids = [await driver.create(driver.index_pod(), index=index) for index in (0, -1, 41)]
        await driver.restart()
        await driver.call("start", *uids)
        assert [(await driver.reach(uid)).exit_code for uid in uids] == [0, 0, 0]
        assert [await driver.index_seen(uid) for uid in uids] == [0, None, 41]

    @with_open_driver
    async def test_a_run_starts_once_however_often_it_is_asked(self, driver):
        uid = await driver.create(driver.pod(0))
        await asyncio.gather(driver.call("start", uid, uid), driver.call("start", uid))
        await driver.restart()
        await driver.call("start", uid)
        ended = await driver.reach(uid)
        assert await driver.call("start", uid) == [ended]
        assert driver.times_started(uid) == 1

    @pytest.mark.parametrize("method", ["start", "abort", "stop"])
    @with_open_driver
    async def test_an_unknown_uid_is_gone_and_is_not_created(self, driver, method):
        assert await driver.phases(method, "unknown") == [Phase.GONE]
        assert await driver.phases(method) == []
        await driver.connector.forget(["unknown"])
        assert await driver.log("unknown", follow=True) == b""
        await driver.restart()
        assert driver.found == {}

    @pytest.mark.parametrize("method", ["abort", "stop"])
    @with_open_driver
    async def test_a_deleted_object_never_starts(self, driver, method):
        uid = await driver.create(driver.pod(0))
        assert await driver.phases(method, uid, uid) == [Phase.GONE, Phase.GONE]
        assert await driver.phases("start", uid) == [Phase.GONE]
        await driver.restart()
        assert await driver.phases("start", uid) == [Phase.GONE]
        assert driver.times_started(uid) == 0

    @pytest.mark.parametrize("methods", [("start", "abort"), ("abort", "start")])
    @with_open_driver
    async def test_racing_start_and_abort_agree(self, driver, methods):
        uid = await driver.create(driver.pod(0))
        first, second = await asyncio.gather(*(driver.phases(method, uid) for method in methods))
        assert (first == [Phase.GONE]) == (second == [Phase.GONE])
        await driver.reach(uid)
        assert driver.times_started(uid) == (0 if first == [Phase.GONE] else 1)

    @with_open_driver
    async def test_abort_and_forget_leave_a_live_run_alone(self, driver):
        uid = await driver.run(driver.pod())
        await driver.reach(uid, Phase.RUNNING)
        await driver.connector.forget([uid])
        assert await driver.phases("abort", uid) == [Phase.RUNNING]

    @with_open_driver
    async def test_an_inert_object_survives_a_restart(self, driver):
        launch = driver.launch(driver.pod(0))
        (uid,) = await driver.connector.create([launch])
        await driver.restart()
        assert driver.found == {uid: FoundRun(uid, launch.job_id, launch.node, SMALL, driver.statuses[uid])}
        assert driver.statuses[uid].phase is Phase.INERT
        await driver.call("start", uid)
        assert (await driver.reach(uid)).reason is EndReason.COMPLETED

    @with_open_driver
    async def test_a_live_run_is_picked_up_and_can_be_stopped(self, driver):
        uid = await driver.run(driver.pod())
        running = await driver.reach(uid, Phase.RUNNING)
        await driver.restart()
        assert driver.found[uid].status == running
        await driver.call("stop", uid)
        await driver.call("stop", uid)
        assert (await driver.reach(uid)).reason is EndReason.CANCELLED

    @with_open_driver
    async def test_a_result_is_kept_until_it_is_forgotten(self, driver):
        uid = await driver.run(driver.pod(3))
        ended = await driver.reach(uid)
        assert await driver.call("stop", uid) == [ended]
        await driver.restart()
        assert driver.found[uid].status == ended
        await driver.connector.forget([uid, uid])
        assert await driver.phases("start", uid) == [Phase.GONE]
        await driver.restart()
        assert driver.found == {}

    @with_open_driver
    async def test_a_time_limit_holds_across_a_restart(self, driver):
        uid = await driver.run(driver.pod(activeDeadlineSeconds=1))
        await driver.restart()
        status = await driver.reach(uid)
        assert status.reason is EndReason.TIME_LIMIT
        assert status.ended_at - status.started_at >= 0.99

    @with_open_driver
    async def test_a_stopped_run_gets_its_grace_and_no_more_and_ends_as_stopped_across_a_restart(self, driver):
        polite, deaf = uids = [await driver.run(driver.slow_stopping_pod(*each)) for each in ((2, 300), (300, 2))]
        for uid in uids:
            await driver.await_readiness(uid)
        asked_at = time.time()
        await driver.call("stop", *uids)
        await driver.restart()
        for uid in (polite, deaf):
            status = await driver.reach(uid)
            assert status.reason is EndReason.CANCELLED
            assert status.ended_at >= asked_at + 1  # Kubernetes rounds times down to seconds.

    @with_open_driver
    async def test_members_learn_their_places_though_a_restart_splits_their_start(self, driver):
        uids = await driver.create_gang(*[driver.member_pod()] * 3)
        await driver.restart()
        await driver.call("start", uids[2])
        await driver.restart()
        assert Phase.INERT not in await driver.phases("start", *uids)
        assert [(await driver.reach(uid)).reason for uid in uids] == [EndReason.COMPLETED] * 3
        assert [await driver.place_seen(uid) for uid in uids] == [(0, 3), (1, 3), (2, 3)]
        assert [driver.times_started(uid) for uid in uids] == [1, 1, 1]

    @with_open_driver
    async def test_an_aborted_gang_never_starts(self, driver):
        uids = await driver.create_gang(driver.pod(0), driver.pod(0))
        assert await driver.phases("abort", *uids) == await driver.phases("start", *uids) == [Phase.GONE] * 2
        assert [driver.times_started(uid) for uid in uids] == [0, 0]

    @with_open_driver
    async def test_a_failed_member_keeps_its_code_and_the_rest_end_as_stopped(self, driver):
        first, failing, last = uids = await driver.create_gang(driver.pod(), driver.pod(7), driver.pod())
        await driver.call("start", *uids)
        await driver.reach(failing)
        await driver.call("stop", *uids)
        assert (driver.statuses[failing].reason, driver.statuses[failing].exit_code) == (EndReason.FAILED, 7)
        assert [(await driver.reach(uid)).reason for uid in (first, last)] == [EndReason.CANCELLED] * 2


class SharedGpuContract:
    """For a connector with Ability.GPU_SHARES, beside its other contract. Its driver has three more methods:

    `async give_gpus(count)` gives the first node that many. `gpu_pod(thousandths)` runs until it is stopped.
    `async device_seen(uid)` names the device that a running run of it was given.
    """

    async def take(self, driver, *shares):
        """Create runs in one batch, from pairs of thousandths and slot."""
        launches = [driver.launch(driver.gpu_pod(part), gpu_shape(part), slot=slot) for part, slot in shares]
        uids = await driver.connector.create(launches)
        driver.uids += [uid for uid in uids if isinstance(uid, str)]
        assert all(isinstance(uid, str) for uid in uids), uids
        return uids

    async def devices(self, driver, *uids):
        await driver.call("start", *uids)
        for uid in uids:
            await driver.reach(uid, Phase.RUNNING)
        return [await driver.device_seen(uid) for uid in uids]

    def shared(self, driver):
        return sorted(gpu.used for gpu in driver.connector.gpus_of(next(iter(driver.nodes))) if gpu.shared)

    @with_open_driver
    async def test_a_slot_has_one_device_to_itself_across_a_restart(self, driver):
        await driver.give_gpus(3)
        assert Ability.GPU_SHARES in next(iter(driver.nodes.values())).abilities
        first, whole, second, other = await self.take(driver, (250, 1), (WHOLE_GPU, NO_SLOT), (500, 1), (600, 0))
        (device,) = await self.devices(driver, first)
        await driver.restart()
        assert [driver.found[uid].gpu_slot for uid in (first, whole, second, other)] == [1, NO_SLOT, 1, 0]
        (third,) = await self.take(driver, (250, 1))
        *sharers, of_whole, of_other = await self.devices(driver, second, third, whole, other)
        assert sharers == [device, device]
        assert len({device, of_whole, of_other}) == 3
        assert self.shared(driver) == [600, 1000]

    @with_open_driver
    async def test_a_device_is_freed_with_the_last_run_of_its_slot(self, driver):
        await driver.give_gpus(2)
        first, last = await self.take(driver, (300, 0), (400, 0))
        device, _ = await self.devices(driver, first, last)
        await driver.call("stop", first)
        await driver.reach(first)
        assert self.shared(driver) == [400]
        assert await self.devices(driver, *await self.take(driver, (WHOLE_GPU, NO_SLOT))) != [device]
        await driver.call("stop", last)
        await driver.reach(last)
        await until(lambda: not self.shared(driver))
        assert await self.devices(driver, *await self.take(driver, (WHOLE_GPU, NO_SLOT))) == [device]


class ProcessContract(ConnectorContract):
    """The rest of the contract, for a ProcessDriver."""

    @with_open_driver
    async def test_each_gang_has_one_address_and_a_pod_may_replace_the_defaults(self, driver):
        one = await driver.create_gang(driver.member_pod(), driver.member_pod(MASTER_PORT="1$(BERTH_RANK)"))
        await driver.restart()
        other = await driver.create_gang(driver.member_pod(MASTER_ADDR="mine"))
        await driver.call("start", *one, *other)
        plain, own_port, own_host = [(await driver.words(uid))[2:] for uid in (*one, *other)]
        address, host, port = plain
        assert address == f"{host}:{port}"
        assert own_port == [address, host, "11"]
        assert own_host[0] != address
        assert own_host[1] == "mine"

    @with_open_driver
    async def test_members_get_what_pytorch_and_jax_read_unless_they_set_it(self, driver):
        script = """echo $BERTH_GANG_ADDRESS $PET_MASTER_ADDR:$PET_MASTER_PORT $JAX_COORDINATOR_ADDRESS $LOCAL_RANK
            echo $RANK $PET_NODE_RANK $JAX_PROCESS_ID $WORLD_SIZE $PET_NNODES $JAX_NUM_PROCESSES"""
        own = {"PET_NODE_RANK": "7", "WORLD_SIZE": "8"}
        uids = await driver.create_gang(driver.script_pod(script, own), driver.script_pod(script))
        await driver.call("start", *uids)
        first, second = [await driver.words(uid) for uid in uids]
        assert first[:3] == second[:3] == [first[0]] * 3
        assert (" ".join(first[3:]), " ".join(second[3:])) == ("0 0 7 0 8 2 2", "0 1 1 1 2 2 2")

    @with_open_driver
    async def test_a_member_may_not_set_its_own_rank(self, driver):
        (refusal,) = await driver.create_gang(driver.member_pod(BERTH_RANK="5"))
        assert refusal == (RefusalKind.REJECTED, "Berth sets BERTH_RANK for this job; remove it from env")

    @with_open_driver
    async def test_a_run_outside_a_gang_gets_none_of_its_variables(self, driver):
        uid = await driver.run(driver.member_pod())
        assert (await driver.words(uid), driver.statuses[uid].exit_code) == ([], 0)
