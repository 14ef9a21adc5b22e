"""The hosts connector with a worker, over a real stream."""

import asyncio
import json
import shutil
import socket

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth_api.v1 import offers_pb2 as pb
from berth_api.v1.offers_pb2_grpc import OfferServiceStub
from berth_connectors.hosts.resources import Room, read_room, write_room
from berth_connectors.interface import RefusalKind
from berth_core.errors import InputError
from berth_core.model import GPU, PORTS, EndReason, Phase, Shape
from berth_core.offers.port_ranges import join_ranges, lowest_ports
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS
from tests.faults.rig.relay import Relay
from tests.support.connector_contract import ProcessContract, SharedGpuContract, until, with_open_driver
from tests.support.hosts_driver import HostsDriver, running
from tests.support.users import bearer


@pytest.fixture
def driver(tmp_path):
    return HostsDriver(tmp_path)


class TestHosts(ProcessContract, SharedGpuContract):
    pass


def offered(driver, name="one"):
    held = driver.connector.registry.book.hosts.get(name)
    return held.amounts if held else {}


async def silence(driver):
    await driver.stop_workers()
    await driver.silent()


@with_open_driver
async def test_each_run_takes_its_own_ports_and_gpus_and_gives_them_back(driver):
    driver.capacity = {"gpu": "3"}
    await driver.restart()
    shape = Shape(((PORTS, 2), (GPU, 1), ("pods", 1)))
    pod = driver.shell_pod("echo $BERTH_PORTS $CUDA_VISIBLE_DEVICES")
    uids = [await driver.create(pod, shape=shape) for _ in range(3)]
    assert (await driver.create(pod, shape=shape)).kind is RefusalKind.CONFLICT
    await driver.restart()
    assert GPU not in offered(driver)
    assert driver.nodes["one"].capacity[GPU] == 3
    await driver.call("start", *uids)
    seen = [await driver.words(uid) for uid in uids]
    assert [gpu for _, gpu in seen] == ["0", "1", "2"]
    ports = [int(port) for some, _ in seen for port in some.split(",")]
    assert ports == sorted(set(ports))
    assert len(ports) == 6
    assert offered(driver)[GPU] == 3


@with_open_driver
async def test_a_batch_takes_room_for_each_run_that_fits_what_the_earlier_ones_left(driver):
    driver.capacity = {"gpu": "3"}
    await driver.restart()
    pod = driver.shell_pod("echo $BERTH_PORTS $CUDA_VISIBLE_DEVICES")
    shapes = [Shape(((PORTS, count), (GPU, count), ("pods", 1))) for count in (2, 2, 1)]
    first, refused, last = await driver.connector.create([driver.launch(pod, shape=shape) for shape in shapes])
    assert refused.kind is RefusalKind.CONFLICT
    await driver.call("start", first, last)
    (ports, gpus), (port, gpu) = await driver.words(first), await driver.words(last)
    assert (gpus, gpu, len({*ports.split(","), port})) == ("0,1", "2", 3)


@with_open_driver
async def test_a_port_that_another_program_takes_is_not_handed_out(driver):
    shape, pod = Shape(((PORTS, 1), ("pods", 1))), driver.shell_pod("echo $BERTH_PORTS")
    (lowest,) = lowest_ports(driver.connector.registry.book.hosts["one"].ports, 1)
    with socket.create_server(("127.0.0.1", lowest)):
        assert await driver.create(pod, shape=shape) == (RefusalKind.CONFLICT, f"port {lowest} of the host is in use")
        (port,) = await driver.words(await driver.run(pod, shape=shape))
    assert int(port) > lowest


@with_open_driver
async def test_an_old_offer_is_rejected_and_what_is_reserved_stays(driver):
    driver.settings = {"leaseOfferExpirySecs": 1}
    await driver.restart()
    book = driver.connector.registry.book
    (first,), whole = book.offers, offered(driver)["cpu"]
    uid = await driver.create(driver.pod(0))
    await until(lambda: book.offers and first not in book.offers)
    assert (offered(driver)["cpu"], driver.nodes["one"].capacity["cpu"]) == (whole - 10, whole)
    await driver.call("start", uid)
    assert (await driver.reach(uid)).exit_code == 0


@with_open_driver
async def test_a_silent_host_keeps_its_runs_and_starts_nothing(driver):
    live, doomed, inert = await running(driver), await running(driver), await driver.create(driver.pod(0))
    await silence(driver)
    assert offered(driver) == {}
    assert await driver.phases("start", live, inert) == [Phase.RUNNING, Phase.INERT]
    assert await driver.phases("stop", doomed, inert) == [Phase.RUNNING, Phase.GONE]
    assert (await driver.create(driver.pod(0))).kind is RefusalKind.CONFLICT
    await driver.restart()
    assert (await driver.reach(doomed)).reason is EndReason.CANCELLED
    await until(lambda: not (driver.folder / "worker/runs" / inert).exists())
    assert [driver.times_started(uid) for uid in (live, doomed, inert)] == [1, 1, 0]
    assert driver.statuses[live].phase is Phase.RUNNING


@pytest.mark.parametrize("stopped", [False, True])
@with_open_driver
async def test_a_start_that_is_lost_on_the_way_is_made_up_for(driver, stopped):
    await silence(driver)
    async with Relay("worker", int(driver.address.rpartition(":")[2])) as relay:
        driver.start_worker(address=relay.address)
        await driver.connected()
        uid = await driver.create(driver.pod(0))
        with relay.impaired("drop-replies"):
            assert await driver.phases("start", uid) == [Phase.PLACED]
            await until(lambda: relay.harmed)
            if stopped:
                await driver.call("stop", uid)
        status = await driver.reach(uid)
    expected = (EndReason.CANCELLED, 0) if stopped else (EndReason.COMPLETED, 1)
    assert (status.reason, driver.times_started(uid)) == expected


@with_open_driver
async def test_a_reservation_on_a_host_that_is_cut_off_is_refused_and_never_starts(driver, monkeypatch):
    await silence(driver)
    async with Relay("worker", int(driver.address.rpartition(":")[2])) as relay:
        driver.start_worker(address=relay.address)
        await driver.connected()
        whole = offered(driver)["cpu"]
        with monkeypatch.context() as patch, relay.impaired("black-hole"):
            patch.setattr("berth_connectors.hosts.connector._PREPARE_SECONDS", 0.1)
            assert (await driver.create(driver.pod(0))).kind is RefusalKind.CONFLICT
            assert driver.nodes["one"].trouble == "are out of contact"
        await until(lambda: offered(driver).get("cpu") == whole)  # The order came late, and was undone.
        assert not any((driver.folder / "worker/runs").iterdir())
        assert not (driver.folder / "starts").exists()


@with_open_driver
async def test_a_run_that_its_host_turns_away_leaves_no_record(driver):
    assert (await driver.create(driver.command_pod({}))).kind is RefusalKind.REJECTED
    await driver.restart()
    assert driver.found == {}


@with_open_driver
async def test_a_second_worker_cannot_take_a_name(driver):
    uid = await running(driver)
    with pytest.raises(InputError, match='another worker is connected as "one"'):
        await driver.start_worker("other")
    with pytest.raises(InputError, match="another worker is using"):
        await driver.start_worker()
    assert await driver.phases("start", uid) == [Phase.RUNNING]


@with_open_driver
async def test_a_worker_without_its_folder_joins_only_once_the_host_is_given_up(driver, caplog):
    uid = await running(driver)
    await silence(driver)
    driver.start_worker("empty")
    await until(lambda: "berth nodes give-up metal/one" in caplog.text)
    assert driver.statuses[uid].phase is Phase.RUNNING
    await driver.connector.release("one")
    assert driver.statuses[uid].reason is EndReason.GIVEN_UP
    await driver.connected()

    await silence(driver)
    driver.start_worker()  # The first returns, and stops what was given up.
    await until(lambda: not (driver.folder / "worker/runs" / uid).exists())
    assert driver.times_started(uid) == 1


@with_open_driver
async def test_a_copied_or_rolled_back_folder_cannot_start_a_run_again(driver, caplog):
    uid = await driver.create(driver.pod())
    folder, kept = driver.folder / "worker", driver.folder / "kept"
    no_pipes = shutil.ignore_patterns("events", "control")
    shutil.copytree(driver.folder / "worker", driver.folder / "copy", ignore=no_pipes)
    await driver.call("start", uid)
    await driver.reach(uid, Phase.RUNNING)
    await silence(driver)
    with pytest.raises(InputError, match="is a copy of a worker's folder"):
        await driver.start_worker("copy")
    kept.mkdir()
    for source, target in ((folder, kept), (driver.folder / "copy", folder)):
        for path in source.glob("runs*"):
            path.rename(target / path.name)
    driver.start_worker()
    await until(lambda: "1 run that this worker's state folder does not know" in caplog.text)
    await driver.stop_workers()
    shutil.rmtree(folder / "runs")
    for path in kept.iterdir():
        path.rename(folder / path.name)
    await driver.restart()
    assert (driver.statuses[uid].phase, driver.times_started(uid)) == (Phase.RUNNING, 1)


@with_open_driver
async def test_an_agent_with_another_folder_leaves_a_workers_runs_alone(driver, caplog):
    uid, own = await running(driver), driver.state_dir
    await driver.close()
    driver.state_dir = driver.folder / "mistaken"
    driver.state_dir.mkdir()
    await driver.open_agent()
    driver.start_worker()
    await until(lambda: "from an agent with another state folder" in caplog.text)
    driver.state_dir = own
    await driver.restart()
    assert await driver.phases("start", uid) == [Phase.RUNNING]


@with_open_driver
async def test_newer_formats_are_refused(driver):
    await driver.close()
    for folder in (driver.folder / "worker", driver.state_dir):
        stamp = json.loads((folder / "format.json").read_text())
        (folder / "format.json").write_text(json.dumps(stamp | {"version": 99}))
    with pytest.raises(InputError, match="has format 99"):
        await driver.start_worker()
    with pytest.raises(InputError, match="has format 99"):
        await driver.open_agent()


@with_open_driver
async def test_another_resource_manager_can_speak_the_stream(driver):
    total = pb.Resources(amounts={"cpu": 4000, "memory": 2**30, "pods": 200})
    hello = pb.HostHello(name="own", store_id="s", address="127.0.0.1", total=total, runs_processes=True)
    token = bearer((driver.state_dir / "worker-token").read_text().strip())
    async with grpc.aio.insecure_channel(driver.address, CLIENT_OPTIONS) as channel:

        async def join(*offers):
            call = OfferServiceStub(channel).Join(metadata=token)
            await call.write(pb.JoinRequest(hello=hello))
            assert (await call.read()).welcome.cluster == "metal"
            await call.write(pb.JoinRequest(offers=offers))
            return call

        bit = pb.Resources(amounts={"cpu": 10, "memory": 2**20, "pods": 1})
        first = await join(*(pb.Offer(id=f"bit-{number}", resources=bit) for number in range(100)))
        await until(lambda: "own" in driver.nodes)
        assert driver.nodes["own"].capacity == {"cpu": 1000, "memory": 100 * 2**20, "pods": 100}

        second = await join(pb.Offer(id="anew", resources=bit))
        await until(lambda: offered(driver, "own").get("cpu") == 10)
        assert await first.code() is grpc.StatusCode.UNAVAILABLE
        creating = asyncio.create_task(driver.connector.create([driver.launch(driver.pod(0), node="own")]))
        (order,) = (await second.read()).prepare
        assert order.resources == bit
        await second.write(pb.JoinRequest(runs=[pb.HostRun(uid=order.uid, state=pb.HOST_RUN_STATE_PREPARED)]))
        assert await creating == [order.uid]

        await second.write(pb.JoinRequest(offers=[pb.Offer(id="bad", resources=pb.Resources(amounts={"cpu": -1}))]))
        assert await second.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert "-1 is no amount of cpu" in await second.details()


ports = st.sets(st.integers(1, 12)).map(lambda some: join_ranges((port, port) for port in some))
amounts = st.dictionaries(st.sampled_from(["cpu", "memory"]), st.integers(1, 9))
rooms = st.builds(Room, amounts, ports, st.sets(st.sampled_from("012")).map(sorted).map(tuple))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(rooms, rooms)
def test_room_taken_and_room_left_add_up_to_the_whole(whole, part):
    left = whole - part
    taken = whole - left
    assert (left + taken).counts() == whole.counts()
    assert set(lowest_ports(left.ports, 99)) == set(lowest_ports(whole.ports, 99)) - set(lowest_ports(part.ports, 99))
    assert not taken - part
    assert read_room(write_room(whole)) == whole
