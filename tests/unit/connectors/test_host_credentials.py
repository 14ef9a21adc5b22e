"""Hosts' own credentials, with real workers and the agent's port on one event loop."""

import asyncio
import contextlib
import stat
import time

import grpc
import pytest

from berth._cert_set import make_set
from berth_api.v1 import offers_pb2 as pb
from berth_api.v1.host_agent_pb2 import RedeemHostInvitationRequest
from berth_api.v1.host_agent_pb2_grpc import HostJoinServiceStub
from berth_api.v1.offers_pb2_grpc import OfferServiceStub
from berth_api.v1.store_relay_pb2 import CallStoreRequest, CallStoreResponse, MeetGangRequest
from berth_api.v1.store_relay_pb2_grpc import HostStoreServiceStub
from berth_connectors.hosts.port_tls import PortTls
from berth_connectors.hosts.registry import tag_of
from berth_core.errors import InputError
from berth_runtime.config.schema import Tls
from berth_runtime.rpc.join_tokens import JoinToken
from berth_runtime.rpc.tls import HeldCredentials, load_credentials
from berth_worker.credential import OwnCredential
from tests.support.connector_contract import until, with_open_driver
from tests.support.hosts_driver import HostsDriver
from tests.support.users import bearer

OK, DENIED, UNKNOWN = grpc.StatusCode.OK, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED


@pytest.fixture
def driver(tmp_path):
    return HostsDriver(tmp_path)


def invite(driver, name="two", seconds=600, tls=None):
    secret = driver.connector.credentials.invite(name, time.time() + seconds)
    return JoinToken(name, secret, *((tls.authority, tls.name) if tls else ()), kind="host")


async def code_of(driver, call):
    async with grpc.aio.insecure_channel(driver.address) as channel:
        try:
            await call(channel)
        except grpc.RpcError as error:
            return error.code()
    return OK


async def redeem(driver, token, secret):
    request, metadata = RedeemHostInvitationRequest(credential=secret), bearer(token.secret)
    return await code_of(driver, lambda to: HostJoinServiceStub(to).RedeemHostInvitation(request, metadata=metadata))


async def speaking_for(driver, name, secret):
    """Return the outcomes of a hello, a call to the store and a gang's meeting, in a host's name."""
    hello, uid = pb.JoinRequest(hello=pb.HostHello(name=name, store_id="s", address="a")), f"run-{tag_of(name)}"

    async def store(_):
        return CallStoreResponse()

    def join():
        # A blocking call, since an asyncio one loses its status if the hello meets the refusal.
        with grpc.insecure_channel(driver.address) as channel:
            next(OfferServiceStub(channel).Join(iter([hello]), metadata=bearer(secret)), None)

    driver.connector.store_route, driver.connector.muster._unstarted = store, lambda _: set()
    calls = (
        lambda _: asyncio.to_thread(join),
        lambda to: HostStoreServiceStub(to).CallStore(CallStoreRequest(uid=uid), metadata=bearer(secret)),
        lambda to: HostStoreServiceStub(to).MeetGang(MeetGangRequest(uid=uid), metadata=bearer(secret)),
    )
    return {await code_of(driver, call) for call in calls}


@with_open_driver
async def test_a_credential_speaks_for_its_own_host_alone_until_it_is_revoked(driver):
    shared, own, token = (driver.state_dir / "worker-token").read_text().strip(), "o" * 40, invite(driver)
    assert await speaking_for(driver, "two", token.secret) == {DENIED}
    assert await redeem(driver, token, own) == OK
    await driver.restart()
    assert await speaking_for(driver, "two", own) == await speaking_for(driver, "three", shared) == {OK}
    assert await speaking_for(driver, "three", own) == await speaking_for(driver, "two", shared) == {DENIED}
    kept = b"".join(file.read_bytes() for file in driver.state_dir.iterdir() if file.is_file())
    assert own.encode() not in kept
    assert token.secret.encode() not in kept

    driver.connector.credentials.revoke("two")
    await driver.restart()
    assert (await speaking_for(driver, "two", own), await redeem(driver, token, own)) == ({UNKNOWN}, UNKNOWN)
    assert await speaking_for(driver, "two", shared) == {DENIED}


@with_open_driver
async def test_a_join_token_is_good_once_and_only_until_it_expires_or_is_replaced(driver):
    replaced, token, expired = invite(driver), invite(driver), invite(driver, "late", seconds=-1)
    assert [await redeem(driver, each, "a" * 40) for each in (expired, replaced, token)] == [UNKNOWN, UNKNOWN, OK]
    assert await redeem(driver, token, "b" * 40) == UNKNOWN
    with pytest.raises(InputError, match="join token, which is used"):
        await driver.start_worker("second", "two", join_token=token)


@with_open_driver
async def test_a_worker_that_crashed_as_it_spent_its_token_joins_with_the_same_one(driver):
    token, folder = invite(driver), driver.folder / "own"
    folder.mkdir()
    assert await redeem(driver, token, OwnCredential(folder, token).secret) == OK
    driver.start_worker("own", "two", join_token=token)
    await driver.connected("two")
    assert stat.S_IMODE((folder / "credential.json").stat().st_mode) == 0o600

    await driver.stop_workers()
    with pytest.raises(InputError, match="join token"):  # A bad token does not cost it the credential that it has.
        await driver.start_worker("own", "two", join_token=JoinToken("two", "wrong", kind="host"))
    driver.start_worker("own", "two", join_token=token)
    await until(lambda: driver.connector.registry.hosts["two"].link)


@with_open_driver
async def test_the_worker_token_can_be_turned_off(driver):
    await driver.close()
    driver.settings = {"allowWorkerToken": False}
    await driver.open_agent()
    with pytest.raises(InputError, match="refused the token"):
        await driver.start_worker()
    driver.start_worker("own", "two", join_token=invite(driver))
    await driver.connected("two")


@pytest.mark.parametrize("has_mesh_certificate", [True, False])
def test_workers_check_the_port_also_after_the_authority_is_replaced(driver, tmp_path, has_mesh_certificate):
    def certified(name):
        make_set(folder := tmp_path / name, [])
        return load_credentials(Tls(ca=folder / "ca.crt", cert=folder / "agent.crt", key=folder / "agent.key"), "agent")

    async def rejoin():
        links = [driver.connector.registry.hosts[name].link for name in ("one", "two")]
        for link in links:
            driver.connector.drop(link, "the test says so")
        await until(lambda: all(host.link for host in driver.connector.registry.hosts.values()))

    async def scenario():
        held, ca_file = HeldCredentials(certified("old")), tmp_path / "old/ca.crt"
        driver.state_dir.mkdir(parents=True, exist_ok=True)
        tls = PortTls(driver.state_dir, held if has_mesh_certificate else None)
        assert PortTls(driver.state_dir, held).authority == tls.authority
        async with contextlib.AsyncExitStack() as stack:
            await driver.open_agent(tls.for_server())
            stack.push_async_callback(driver.close)
            driver.start_worker(ca_file=ca_file if has_mesh_certificate else driver.state_dir / "worker-ca.crt")
            await driver.connected()
            driver.start_worker("own", "two", join_token=invite(driver, tls=tls))
            await driver.connected("two")
            held.replace(new := certified("new"))
            ca_file.write_bytes(new.authority)
            await rejoin()

    asyncio.run(scenario())
