"""Which devices a machine offers. A script stands in for nvidia-smi."""

import asyncio
import os

import pytest

from berth_connectors.local.machine import inspect_machine
from berth_core.model import GPU, Shape
from tests.support.connector_contract import with_open_driver
from tests.support.connector_drivers import LocalDriver

NVIDIA_SMI = """#!/bin/sh
for i in 0 1 2 3; do
  if [ "$1" != -L ]; then echo "$i, GPU-${i}abc, NVIDIA A100"; continue; fi
  echo "GPU $i: NVIDIA A100 (UUID: GPU-${i}abc)"
  if [ $i = "$SPLIT" ]; then
    echo "  MIG 3g.20gb     Device  0: (UUID: MIG-aa11)"
    echo "  MIG 3g.20gb     Device  1: (UUID: MIG-bb22)"
  fi
done
"""


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    path = tmp_path / "nvidia-smi"
    path.write_text(NVIDIA_SMI)
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return path


@pytest.fixture
def offered(tmp_path, monkeypatch):
    def find(visible, capacity=None):
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        node, gpu_ids = inspect_machine({} if capacity is None else {GPU: str(capacity)}, {}, tmp_path)
        assert node.capacity.get(GPU, 0) == len(gpu_ids)
        return ",".join(gpu_ids)

    return find


@pytest.fixture
def driver(tmp_path):
    return LocalDriver(tmp_path)


@pytest.mark.parametrize(
    ("visible", "capacity", "devices", "warning"),
    [
        ("2,3", 3, "2,3", "says 3 GPUs, but CUDA_VISIBLE_DEVICES allows 2"),
        ("", 1, "", "allows 0"),
        (None, 5, "0,1,2,3", "nvidia-smi lists 4"),
        ("2,3", 1, "2", ""),
        ("GPU-3a, 1,1", None, "3,1", ""),
        ("0,2,-1,1", None, "0,2", '"-1" in CUDA_VISIBLE_DEVICES names no device'),
        ("GPU-", None, "", "names no device"),
    ],
)
def test_no_device_is_offered_that_the_agent_may_not_use(offered, caplog, visible, capacity, devices, warning):
    assert offered(visible, capacity) == devices
    assert warning in caplog.text if warning else not caplog.text


def test_without_nvidia_smi_the_capacity_is_believed_within_the_visible_devices(offered, nvidia_smi):
    nvidia_smi.write_text("#!/bin/sh\nexit 9\n")
    assert [offered(None), offered(None, 2), offered("2,3"), offered("2,3", 3)] == ["", "0,1", "", "2,3"]


@pytest.mark.parametrize(
    ("visible", "devices"),
    [
        (None, "0,MIG-aa11,MIG-bb22,2,3"),
        ("1", "MIG-aa11,MIG-bb22"),
        ("MIG-bb,MIG-gone", "MIG-bb22"),
        ("MIG-GPU-1abc/1/0", "MIG-GPU-1abc/1/0"),
    ],
)
def test_each_mig_slice_is_a_device(offered, monkeypatch, visible, devices):
    monkeypatch.setenv("SPLIT", "1")
    assert offered(visible) == devices


async def seen_by_a_job(driver, count):
    shape = Shape(((GPU, count), ("pods", 1)) if count else (("pods", 1),))
    uid = await driver.run(driver.shell_pod("echo ${CUDA_VISIBLE_DEVICES-all}"), shape=shape)
    await driver.reach(uid)
    return (await driver.log(uid)).decode().strip()


@with_open_driver
async def test_a_job_is_given_a_slice_by_its_uuid(driver, monkeypatch):
    monkeypatch.setenv("SPLIT", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bb22,MIG-aa11")
    await driver.restart()
    (node,) = driver.nodes.values()
    assert (node.capacity[GPU], node.labels["nvidia.com/gpu.product"]) == (2, "NVIDIA-A100-MIG-3g.20gb")
    assert await seen_by_a_job(driver, 1) == "MIG-bb22"


@with_open_driver
async def test_a_job_sees_no_gpu_where_the_agent_may_use_none(driver, monkeypatch):
    driver.settings = {"capacity": {GPU: 0}}
    await driver.restart()
    assert await seen_by_a_job(driver, 0) == ""
    driver.settings = {}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    await driver.restart()
    assert await seen_by_a_job(driver, 0) == ""


@with_open_driver
async def test_a_gpu_jobs_memory_is_sampled_and_no_other_job_wakes_the_driver(driver, nvidia_smi):
    calls = nvidia_smi.with_name("calls")
    nvidia_smi.write_text(f'#!/bin/sh\necho >> {calls}\ncase $1 in --query-gpu=*) echo "0, GPU-0abc, 512";; esac\n')

    async def measured(uid):
        async with asyncio.timeout(60):
            while not (use := (await driver.connector.measure([uid])).get(uid)) or use.problem:
                await asyncio.sleep(0.05)
        return use

    assert (await measured(await driver.run(driver.pod()))).gpu_memory_bytes is None
    assert not calls.exists()
    uid = await driver.run(driver.pod(), shape=Shape(((GPU, 1), ("pods", 1))))
    assert (await measured(uid)).gpu_memory_bytes == 512 * 2**20
    await driver.connector.stop([uid])
    assert (await driver.reach(uid)).use.peak_gpu_memory_bytes == 512 * 2**20
