"""Shares of a GPU on this machine and on a worker, beyond the contract. Scripts stand in for NVIDIA's programs."""

import os

import pytest

from berth import Gpu
from berth.cli.fleet.listing import _devices
from berth_agent.node_listing import _encode_gpus
from berth_api.v1.fleet_pb2 import Node
from berth_api.v1.status_pb2 import VERDICT_FAULT, VERDICT_OK
from berth_connectors.interface import GpuUse, RefusalKind
from berth_connectors.kubernetes.client.objects import GPU_SLOT, Metadata, Pod
from berth_connectors.kubernetes.gpus.sharer_pod import slot_of
from berth_connectors.local import mps
from berth_connectors.local.accounts import Account
from berth_connectors.usage import gpu_memory
from berth_core.errors import InputError
from berth_core.model import GPU, NO_SLOT, WHOLE_GPU, Ability, Phase
from tests.support.connector_contract import gpu_shape, until, with_open_driver
from tests.support.connector_drivers import LocalDriver
from tests.support.hosts_driver import HostsDriver
from tests.support.nvidia import Nvidia

on_a_worker = pytest.mark.parametrize("driver", [HostsDriver], indirect=True)


@pytest.fixture(autouse=True)
def nvidia(tmp_path, monkeypatch):
    return Nvidia(tmp_path / "nvidia", monkeypatch)


@pytest.fixture(params=[LocalDriver, HostsDriver])
def driver(request, tmp_path):
    return request.param(tmp_path)


def create(driver, part, slot=NO_SLOT, pod=None):
    return driver.create(pod or driver.gpu_pod(part), shape=gpu_shape(part), slot=slot)


def node_of(driver):
    return next(iter(driver.nodes.values()))


@with_open_driver
async def test_no_device_is_overfilled_or_given_whole_whatever_the_agent_believes(driver):
    first, whole = await create(driver, 600, 0), await create(driver, WHOLE_GPU)
    refusals = [await create(driver, 401, 0), await create(driver, 100, 1), await create(driver, WHOLE_GPU)]
    assert [each.kind for each in refusals] == [RefusalKind.CONFLICT] * 3
    last = await create(driver, 400, 0)
    await driver.call("start", first, whole, last)
    seen = [await driver.first_words(uid) for uid in (first, whole, last)]
    assert seen == [["0", "0.6"], ["1", "whole"], ["0", "0.4"]]
    assert node_of(driver).capacity[GPU] == 2


@on_a_worker
@with_open_driver
async def test_a_worker_turns_away_a_share_whose_device_it_has_just_offered(driver, monkeypatch):
    first = await driver.run(driver.gpu_pod(500), shape=gpu_shape(500), slot=0)
    await driver.reach(first, Phase.RUNNING)
    connector, delayed = driver.connector, []
    apply_update = connector.apply_update

    async def delay_the_end(link, update):
        delayed.append(update)
        if update.failures or any(run.uid != first for run in update.runs):
            monkeypatch.setattr(connector, "apply_update", apply_update)
            for each in delayed:
                await apply_update(link, each)

    monkeypatch.setattr(connector, "apply_update", delay_the_end)
    await driver.call("stop", first)
    await until(lambda: any(update.offers for update in delayed))
    assert await create(driver, 500, 0) == (RefusalKind.CONFLICT, "GPU 0 is no longer shared")
    wholes = [await create(driver, WHOLE_GPU) for _ in range(2)]
    await driver.call("start", *wholes)
    assert {await driver.device_seen(uid) for uid in wholes} == {"0", "1"}


@with_open_driver
async def test_mps_limits_a_share_and_without_its_daemon_the_node_takes_none(driver, nvidia, monkeypatch, caplog):
    monkeypatch.setattr(mps, "_PAUSE_SECONDS", 0.1)
    assert await driver.connector.check_mps() == []
    driver.runner_settings = {"mpsDir": nvidia.pipes}
    await driver.restart()
    pod = driver.shell_pod("env | grep ^CUDA_M | sort; echo $CUDA_VISIBLE_DEVICES")
    share, whole = await create(driver, 125, 0, pod), await create(driver, WHOLE_GPU, pod=pod)
    await driver.call("start", share)
    assert await driver.words(share) == [
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=13",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=2000MB",
        f"CUDA_MPS_PIPE_DIRECTORY={nvidia.pipes}",
        "GPU-aa",
    ]
    own_limit = driver.script_pod("true", {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "100"})
    assert (await create(driver, 125, 0, own_limit)).kind is RefusalKind.REJECTED
    await until(lambda: node_of(driver).capacity[GPU] == 2)

    nvidia.daemon.unlink()
    assert (await create(driver, 125, 0)).kind is RefusalKind.CONFLICT
    await until(lambda: Ability.GPU_SHARES not in node_of(driver).abilities)
    (check,) = await driver.connector.check_mps()
    assert check.verdict == VERDICT_FAULT
    assert f"no MPS daemon answers at {nvidia.pipes}" in check.message
    assert "taking no shares" in caplog.text
    await driver.call("start", whole)
    assert await driver.words(whole) == ["1"]

    nvidia.daemon.touch()
    await until(lambda: Ability.GPU_SHARES in node_of(driver).abilities)
    assert [check.verdict for check in await driver.connector.check_mps()] == [VERDICT_OK]


def test_mps_is_refused_where_it_could_enforce_nothing(nvidia):
    with pytest.raises(InputError, match="one Unix account at a time"):
        mps.Mps(nvidia.pipes, ["0"], [Account(2001, 2001), Account(2002, 2002)])
    with pytest.raises(InputError, match="does not tell that of MIG-x"):
        mps.Mps(nvidia.pipes, ["0", "MIG-x"], [Account(2001, 2001)] * 2)


@pytest.mark.parametrize(
    ("shares_pids", "programs", "expected"),
    [
        (True, "10, GPU-aa, 400\n{other}, GPU-aa, 900\n", 400 * 2**20),
        (True, "{other}, GPU-aa, 900\n", 0),
        (True, None, None),
        (False, "", None),
    ],
)
def test_a_share_is_never_charged_its_neighbours_memory(nvidia, monkeypatch, shares_pids, programs, expected):
    monkeypatch.setattr(gpu_memory, "_shares_drivers_pids", lambda: shares_pids)
    if programs is None:
        nvidia.programs.unlink()
    else:
        nvidia.programs.write_text(programs.format(other=os.getpid()))
    assert gpu_memory.GpuMemory().of(["0"], {10, 11}, shared=True) == expected


@pytest.mark.parametrize(
    ("known", "count", "used", "cell"),
    [
        ([], 8, 3, "3*whole,5*free"),
        ([GpuUse("GPU-aa", 750, shared=True)], 4, 2, "0.75,whole,2*free"),
        (
            [GpuUse("0", 1000, shared=True), GpuUse("1", 1000), *map(GpuUse, "2346")],
            6,
            2,
            "0=1,1=whole,2-4=free,6=free",
        ),
        ([], 10**9, 1, "whole,255*free"),
    ],
)
def test_a_nodes_devices_are_listed_in_a_few_words(known, count, used, cell):
    listed = Node.FromString(_encode_gpus(tuple(known), count, used)).gpus
    assert _devices([Gpu(id=gpu.id, state=gpu.state, used_thousandths=gpu.used_thousandths) for gpu in listed]) == cell


@pytest.mark.parametrize(("mark", "slot"), [("0", 0), ("1023", 1023), ("", NO_SLOT), ("9" * 30, NO_SLOT)])
def test_a_restarted_agent_reads_any_slot_that_it_wrote_on_a_pod(mark, slot):
    assert slot_of(Pod(metadata=Metadata(name="pod", uid="uid", annotations={GPU_SLOT: mark}))) == slot
