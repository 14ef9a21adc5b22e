"""What the scheduler lets the other end of a tunnel do. Most tests speak the protocol themselves."""

import json
import os
import queue
import socket
import sqlite3
import threading
from contextlib import ExitStack, closing, suppress
from datetime import timedelta

import grpc
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from berth import JobSpec, _cert_set
from berth_api.v1 import tunnel_pb2 as pb
from berth_api.v1.admin_pb2 import InviteClusterRequest, RevokeClusterRequest
from berth_api.v1.admin_pb2_grpc import AdminServiceStub
from berth_api.v1.status_pb2 import GetStatusRequest
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_api.v1.tunnel_pb2_grpc import RouteServiceStub, TunnelServiceStub
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS, SERVICE_NAME, expecting
from berth_runtime.rpc.issuing import certificate_digest, issue_for_cluster, new_key
from berth_runtime.rpc.join_tokens import read_join_token
from berth_runtime.rpc.service_auth import BY_CERTIFICATE
from berth_runtime.rpc.tunnels import target
from berth_submit.tunnels.allowances import MAX_OPENING
from tests.support.joined import JoinedAgent
from tests.support.mesh import Mesh, wait_until
from tests.support.ports import free_address
from tests.support.simulated import is_listening
from tests.support.valve import Valve

PATIENCE = 60


def bearing(token):
    return {"metadata": [("authorization", f"Bearer {token}")], "timeout": PATIENCE}


def public(key):
    return key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def refusal(act):
    with pytest.raises(grpc.RpcError) as caught:
        act()
    return f"{caught.value.code().name}: {caught.value.details()}"


class Stream:
    def __init__(self, method, token):
        self._requests = queue.SimpleQueue()
        self.call = method(iter(self._requests.get, None), **bearing(token))
        self.call.add_done_callback(lambda _: self._requests.put(None))
        self.send = self._requests.put

    def next(self, kind):
        return getattr(next(each for each in self.call if kind == "data" or each.HasField(kind)), kind)

    def end(self):
        return refusal(lambda: list(self.call))


class Dialler:
    """An invited cluster that has enrolled."""

    def __init__(self, mesh, name):
        self.mesh, self.name, self.key = mesh, name, new_key()
        invitation = InviteClusterRequest(cluster=name, labels={"site": name})
        (mesh.folder / "token").write_text(mesh.admin.InviteCluster(invitation, **bearing(mesh.token)).join_token)
        self.secret = read_join_token(mesh.folder / "token").secret
        self.chain = self.enrol(self.key)

    def enrol(self, key):
        request = pb.EnrolRequest(cluster=self.name, public_key=public(key))
        return self.mesh.tunnel.Enrol(request, **bearing(self.secret)).certificate

    def dial(self):
        return Stream(self.mesh.tunnel.KeepLane, certificate_digest(self.chain).hex())

    def lane(self, key=None, signed=None, **hello):
        lane = self.dial()
        lane.challenge = lane.next("challenge")
        signature = (key or self.key).sign(b"berth lane " + (signed or lane.challenge), ec.ECDSA(hashes.SHA256()))
        hello = {"cluster": self.name, "lane": pb.LANE_BULK, "signature": signature} | hello
        lane.send(pb.KeepLaneRequest(hello=hello))
        lane.welcome = lane.next("welcome")
        return lane

    def connect(self):
        """Ask the gateway for this cluster, as a service does."""
        connection = socket.create_connection(self.mesh.gateway.split(":"), PATIENCE)
        connection.sendall(f"CONNECT {target(self.name, pb.LANE_BULK)} HTTP/1.0\r\n\r\n".encode())
        return self.mesh.stack.enter_context(connection)

    def carried(self, lane):
        """Return the two ends of one connection, and its ticket. Submit's own connections are carried too."""
        connection = self.connect()
        connection.sendall(b"ping")
        while True:
            carry = Stream(self.mesh.tunnel.Carry, ticket := lane.next("ticket"))
            if carry.next("data") == b"ping":
                assert connection.recv(100) == b"HTTP/1.1 200 OK\r\n\r\n"
                return connection, carry, ticket


def channel(mesh, address, key=None, chain=None):
    if "tls" not in mesh.config:
        return mesh.stack.enter_context(grpc.insecure_channel(address, CLIENT_OPTIONS))
    secret = key and key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    credentials = grpc.ssl_channel_credentials((mesh.folder / "certs/ca.crt").read_bytes(), secret, chain)
    options = [*CLIENT_OPTIONS, expecting(SERVICE_NAME)]
    return mesh.stack.enter_context(grpc.secure_channel(address, credentials, options))


def running(folder, tls):
    gateway = free_address()
    # A proxy's exceptions in the environment must not take a service past the gateway.
    mesh = Mesh(
        folder, {"defaultCluster": False, "services": {"gatewayListen": gateway}}, {"no_proxy": "*,.internal"}, "sqlite"
    )
    if tls:
        _cert_set.make_set(mesh.folder / "certs", [])
        mesh.config["tls"] = {"ca": "certs/ca.crt", "cert": "certs/service.crt", "key": "certs/service.key"}
    with mesh, ExitStack() as mesh.stack:
        assert not is_listening(gateway)
        mesh.gateway, submit = gateway, channel(mesh, mesh.address)
        mesh.admin, mesh.tunnel = AdminServiceStub(submit), TunnelServiceStub(submit)
        yield mesh


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    yield from running(tmp_path_factory.mktemp("plain"), tls=False)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    yield from running(tmp_path_factory.mktemp("secure"), tls=True)


def test_a_lane_takes_the_certificates_own_key_cluster_and_a_fresh_challenge(plain):
    east, west = Dialler(plain, "east"), Dialler(plain, "west")
    lane = east.lane()
    assert lane.welcome.labels == {"site": "east"}
    assert lane.welcome.caller_token != west.lane().welcome.caller_token

    assert "PERMISSION_DENIED: the certificate is for" in refusal(lambda: east.lane(cluster="west"))
    assert "UNAUTHENTICATED: the agent's key is not" in refusal(lambda: east.lane(key=west.key))
    assert "UNAUTHENTICATED: the agent's key is not" in refusal(lambda: east.lane(signed=lane.challenge))
    assert "PERMISSION_DENIED: the join token has been used" in refusal(lambda: east.enrol(new_key()))
    east.carried(lane)  # None of that has cost it its lane.


def test_a_stranger_is_refused_before_it_has_sent_a_message(plain):
    for name in ("Enrol", "KeepLane", "Carry"):
        method = channel(plain, plain.address).stream_stream(f"/berth.v1.TunnelService/{name}")
        for token in ("", "ab" * 32, plain.token):
            assert Stream(method, token).end().startswith("UNAUTHENTICATED")


def test_those_who_only_know_a_certificate_hold_few_places_and_cannot_keep_its_agent_out(plain):
    known, idle = Dialler(plain, "known"), []
    for _ in range(MAX_OPENING):
        idle.append(known.dial())
        idle[-1].next("challenge")
    known.lane()
    assert idle[0].end().startswith("UNAVAILABLE")


def test_a_ticket_is_good_once(plain):
    dialler = Dialler(plain, "once")
    connection, carry, ticket = dialler.carried(dialler.lane())
    assert "UNAUTHENTICATED: the ticket is used" in Stream(plain.tunnel.Carry, ticket).end()
    carry.send(pb.CarryRequest(data=b"pong"))
    assert connection.recv(100) == b"pong"


def test_a_lane_goes_to_a_later_start_of_the_agent_and_never_back(plain):
    dialler = Dialler(plain, "restarted")
    earlier = dialler.lane(incarnation=1)
    later = dialler.lane(incarnation=2, lane=pb.LANE_PLACEMENT)
    assert earlier.end().startswith("UNAVAILABLE")
    assert "PERMISSION_DENIED: an agent that started later" in refusal(lambda: dialler.lane(incarnation=1))
    assert later.call.is_active()


def test_a_renewed_certificate_ends_the_one_before_once_it_is_used(plain):
    dialler, key = Dialler(plain, "renewed"), new_key()
    lane, before = dialler.lane(), dialler.chain
    lane.send(pb.KeepLaneRequest(renewal_key=public(key)))
    dialler.chain = lane.next("certificate")
    dialler.carried(lane)
    renewed = dialler.lane(key=key, lane=pb.LANE_PLACEMENT)
    assert lane.end().startswith("UNAVAILABLE")
    dialler.chain = before
    assert "UNAUTHENTICATED: the certificate has been revoked or replaced" in refusal(dialler.lane)

    for _ in range(20):
        renewed.send(pb.KeepLaneRequest(renewal_key=public(key)))
    assert "UNAVAILABLE: this cluster renews its certificate too often" in renewed.end()


def test_a_certificate_that_expires_ends_its_lane(plain):
    dialler = Dialler(plain, "expiring")
    dialler.chain = issue_for_cluster("expiring", public(dialler.key), timedelta(seconds=1.5))
    with closing(sqlite3.connect(plain.state_dir / "ledger.db", timeout=PATIENCE)) as ledger, ledger:
        listed = certificate_digest(dialler.chain), dialler.chain
        ledger.execute("UPDATE cluster_certificates SET digest = ?, chain = ? WHERE cluster = 'expiring'", listed)
    for _ in ("while it is open", "as it opens"):
        assert 'UNAUTHENTICATED: the certificate of cluster "expiring" expired' in refusal(
            lambda: list(dialler.lane().call)
        )


def test_an_agent_that_stops_reading_stops_the_service_and_fills_no_buffer_of_submit(plain):
    dialler, sent = Dialler(plain, "deaf"), 0
    connection, _, _ = dialler.carried(dialler.lane())
    connection.settimeout(0.5)
    with suppress(TimeoutError):
        while sent < 2**27:
            sent += connection.send(bytes(2**20))
    assert sent < 2**27


class BulkValve(Valve):
    """Holds only a connection that has carried a lot."""

    carried = threading.local()

    def _passes(self, way, size):
        self.carried.size = getattr(self.carried, "size", 0) + size
        return self.carried.size < 2**20 or super()._passes(way, size)


def test_a_job_runs_while_another_ones_files_stall_the_bulk_lane(secure):
    (source := secure.folder / "source").mkdir()
    (source / "data").write_bytes(os.urandom(4 * 2**20))
    with BulkValve(int(secure.address.rpartition(":")[2])) as valve:
        cluster = {"name": "real", "connector": "local", "capacity": {"cpu": 4}}
        agent = JoinedAgent(secure, cluster, address=f"127.0.0.1:{valve.port}").ready()
        valve.hold("replies", 0)
        client = secure.client()
        stalled = client.submit(JobSpec(["mv", "data", "out"], upload=source, keep=["out"]))
        wait_until(lambda: valve.is_holding)

        assert client.wait(client.submit(JobSpec(["true"])), timeout=PATIENCE).state == "succeeded"
        assert client.get(stalled).state != "succeeded"
        valve.open()
        assert client.wait(stalled, timeout=PATIENCE).state == "succeeded"
        agent.kill()
    wait_until(lambda: "watching cluster real: its agent is not connected" in secure.log("sampler"))
    assert not any("proxy" in secure.log(name) for name in ("submit", "sampler", "commit"))


def test_revoking_a_cluster_ends_its_open_lanes_and_connections_and_no_others(secure):
    gone, kept = Dialler(secure, "gone"), Dialler(secure, "kept")
    lane, kept_lane = gone.lane(), kept.lane()
    connection, _, _ = gone.carried(lane)
    secure.admin.RevokeCluster(RevokeClusterRequest(cluster="gone"), **bearing(secure.token))

    assert 'PERMISSION_DENIED: cluster "gone" has been revoked' in lane.end()
    assert connection.recv(100) == b""
    assert b" 503 " in gone.connect().recv(100)
    assert "UNAUTHENTICATED: the certificate has been revoked" in refusal(gone.lane)
    kept.carried(kept_lane)


@pytest.mark.parametrize("kind", ["plain", "secure"])
def test_nothing_that_a_joined_agent_holds_opens_another_service_or_the_users_api(kind, request):
    mesh = request.getfixturevalue(kind)
    agent = Dialler(mesh, "curious")
    welcome = agent.lane().welcome
    assert (bool(welcome.authorities), bool(welcome.caller_token)) == (kind == "secure", kind == "plain")
    tokens = [agent.secret, certificate_digest(agent.chain).hex(), welcome.caller_token, BY_CERTIFICATE]
    addresses = json.loads((mesh.state_dir / "mesh.yaml").read_text())["services"]

    for name in ("submit", "sampler", "decision", "commit", "rebalancer"):
        to = channel(mesh, addresses[name], agent.key, agent.chain)
        expected = "UNAVAILABLE" if kind == "secure" and name != "submit" else "UNAUTHENTICATED"
        assert is_listening(addresses[name])
        calls = [(StatusServiceStub(to).GetStatus, GetStatusRequest())]
        if name == "sampler":
            calls.append((RouteServiceStub(to).SetRoutes, pb.SetRoutesRequest()))
        if name == "submit":
            calls.append((AdminServiceStub(to).InviteCluster, InviteClusterRequest(cluster="another")))
        for token in tokens:
            for call, message in calls:
                assert refusal(lambda: call(message, **bearing(token))).startswith(expected), name  # noqa: B023
