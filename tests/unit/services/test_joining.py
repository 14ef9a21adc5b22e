"""A joined agent's token, key and settings, against a stand-in for Submit."""

import asyncio
import contextlib
import json
import random
from datetime import timedelta
from types import SimpleNamespace

import grpc
import pytest

from berth.supervisor.ports import split_address
from berth_agent.joining.dialling import dial, explain
from berth_agent.joining.main import JoinedAgent, configured
from berth_agent.joining.membership import Identity, Membership, Welcome, identity_from, make_key, public_part
from berth_agent.joining.tunnel import Tunnel, UnusableWelcomeError, pause_after
from berth_api.v1 import tunnel_pb2 as pb
from berth_api.v1 import tunnel_pb2_grpc as rpc
from berth_core.errors import InputError
from berth_runtime.config.schema import Config
from berth_runtime.rpc.issuing import issue_for_cluster
from berth_runtime.rpc.join_tokens import JoinToken
from berth_runtime.service import Join

OWN = Config.model_validate({"clusters": [{"name": "edge", "connector": "local"}]})
SERVICE = SimpleNamespace(cluster="edge", config=OWN)
DAY = 86_400


class Submit(rpc.TunnelServiceServicer):
    def __init__(self):
        self.enrolments, self.answers = asyncio.Queue(), asyncio.Event()

    async def Enrol(self, request, context):
        self.enrolments.put_nowait((dict(context.invocation_metadata())["authorization"], request.public_key))
        await self.answers.wait()
        return pb.EnrolResponse(certificate=issue_for_cluster(request.cluster, request.public_key))

    async def KeepLane(self, requests, context):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "revoked")


@contextlib.asynccontextmanager
async def serving(submit):
    server = grpc.aio.server()
    rpc.add_TunnelServiceServicer_to_server(submit, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        yield address
    finally:
        await server.stop(None)


@contextlib.asynccontextmanager
async def running(folder, address):
    enrolled = asyncio.Event()
    join = Join([address], folder / "token", None, roots_are_chosen=False)
    task = asyncio.create_task(Tunnel(SERVICE, join, Membership(folder), 1, None, None, enrolled.set).run())
    try:
        async with asyncio.timeout(30):
            yield enrolled
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def identity(lifetime=timedelta(days=30)):
    key = make_key()
    return identity_from(key, issue_for_cluster("edge", public_part(key), lifetime))


def welcome(caller_token="first", **settings):
    return pb.LaneWelcome(settings=json.dumps(settings), caller_token=caller_token)


def test_a_crash_before_the_certificate_is_stored_wastes_no_token(tmp_path):
    async def scenario():
        (tmp_path / "token").write_text(JoinToken("edge", "secret").encode())
        async with serving(submit := Submit()) as address:
            async with running(tmp_path, address):
                first = await submit.enrolments.get()
            (tmp_path / "token").unlink()
            submit.answers.set()
            async with running(tmp_path, address) as enrolled:
                await enrolled.wait()
            assert await submit.enrolments.get() == first
        assert first == ("Bearer secret", public_part(Membership(tmp_path).record.identity.key))

    asyncio.run(scenario())


@pytest.mark.parametrize(("name", "message"), [(None, "Pass --join-token-file"), ("gone", "cannot read the join")])
def test_a_first_start_needs_a_token(tmp_path, name, message):
    join = Join(["127.0.0.1:1"], name and tmp_path / name, None, roots_are_chosen=False)
    with pytest.raises(InputError, match=message):
        Tunnel(SERVICE, join, Membership(tmp_path), 1, None, None, None)


def test_a_damaged_token_is_named_and_does_not_stop_an_agent_that_has_joined(tmp_path, caplog):
    (membership := Membership(tmp_path)).update(identity=identity())
    (tmp_path / "token").write_text(JoinToken("edge", "secret").encode()[:-9])
    Tunnel(SERVICE, Join(["127.0.0.1:1"], tmp_path / "token", None, False), membership, 1, None, None, None)
    assert "cut short or damaged" in caplog.text


@pytest.mark.parametrize(("content", "message"), [("{", "is damaged"), ('{"format": 2}', "Upgrade")])
def test_a_record_that_cannot_be_read_is_refused_and_left_alone(tmp_path, content, message):
    (tmp_path / "membership.json").write_text(content)
    with pytest.raises(InputError, match=message):
        Membership(tmp_path)
    assert (tmp_path / "membership.json").read_text() == content


def test_a_url_is_refused_as_an_address_and_not_dialled_for_ever():
    with pytest.raises(InputError, match="write HOST:PORT"):
        split_address("https://berth.example.com:7443", "--join")
    assert split_address("[::1]:7443", "--join") == ("[::1]", 7443)


def test_a_certificate_for_another_key_is_not_taken():
    with pytest.raises(InputError, match="no certificate for this agent's key"):
        identity_from(make_key(), identity().chain)


def test_renewal_comes_after_a_third_of_the_life_whatever_the_clock_says():
    fresh, dice = identity(), random.Random(1)
    assert fresh.renew_at - fresh.received_at == pytest.approx(10 * DAY, abs=5)
    for _ in range(50):
        received_at = fresh.received_at + dice.uniform(-90, 90) * DAY
        assert 5 * DAY < Identity(fresh.key, fresh.chain, received_at).renew_at - received_at < 11 * DAY


def test_a_clock_that_was_ahead_and_is_put_right_does_not_let_the_certificate_expire():
    fresh = identity()
    now = fresh.received_at
    assert fresh.seconds_to_renewal(now + DAY) == pytest.approx(9 * DAY, abs=5)
    for ahead in (2, 25, 400):
        assert Identity(fresh.key, fresh.chain, now + ahead * DAY).seconds_to_renewal(now + DAY) <= 0


def test_a_refused_agent_asks_rarely_and_a_cut_one_soon():
    assert pause_after(0, refused=False) <= 0.2
    assert pause_after(10_000, refused=False) <= 5
    assert 30 <= pause_after(10_000, refused=True) <= 120


def test_a_token_of_a_mesh_with_tls_is_never_sent_without_it():
    async def scenario():
        async with serving(submit := Submit()) as address:
            join, token = Join([address], None, None, False), JoinToken("edge", "secret", server_name="localhost")
            async with dial(join, address, token, b"", may_be_plain=True) as channel:
                with pytest.raises(grpc.aio.AioRpcError) as caught:
                    await rpc.TunnelServiceStub(channel).Enrol(pb.EnrolRequest(), timeout=20)
            assert submit.enrolments.empty()
            assert "TLS handshake failed" in explain(caught.value)

    asyncio.run(scenario())


def test_only_the_plugins_that_an_agent_runs_need_be_installed():
    def settings(**keys):
        return Welcome(json.dumps(keys), {}, "", b"", "token")

    assert configured(OWN, "edge", settings(plugins={"filter": ["Elsewhere"]})).plugins.filter[0].name == "Elsewhere"
    with pytest.raises(InputError, match='unknown plugin "Elsewhere"'):
        configured(OWN, "edge", settings(samplingPlugins={"filter": ["Elsewhere"]}))


def test_settings_that_cannot_be_used_stop_only_an_agent_that_has_no_others(tmp_path):
    agent = JoinedAgent(SERVICE, Membership(tmp_path), tmp_path / "socket")
    bad = welcome("second", samplingPlugins={"filter": ["Elsewhere"]})
    with pytest.raises(UnusableWelcomeError, match="Elsewhere"):
        agent.take_welcome(bad)
    agent.take_welcome(welcome(reservationSeconds=7))
    agent.take_welcome(bad)
    kept = Membership(tmp_path).record.welcome
    assert (kept.settings, kept.caller_token) == ('{"reservationSeconds": 7}', "second")
    (check,) = asyncio.run(agent.check())
    assert "Elsewhere" in check.message
