"""TLS on the public endpoint and between the services."""

import asyncio
import json
import ssl
import stat
from datetime import timedelta

import grpc
import pytest
from cryptography import x509
from grpc_health.v1 import health_pb2, health_pb2_grpc

import berth
from berth import _cert_set
from berth._endpoint import Endpoint, Locator, Trust
from berth._sign_in import console_link
from berth.supervisor.ports import Ports
from berth_api.v1.status_pb2 import GetStatusRequest
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_core.errors import InputError
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Tls
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS, SERVICE_NAME, expecting
from berth_runtime.rpc.channels import Channels
from berth_runtime.rpc.service_auth import BY_CERTIFICATE
from berth_runtime.rpc.tls import hosts_of, is_issued_by, load_credentials
from tests.support.mesh import Mesh, wait_until
from tests.support.ports import free_addresses
from tests.support.visitor import Visitor

FAR = {"name": "far", "connector": "local"}
OFF_LOOPBACK = "192.0.2.1:7444"  # Only ever refused, before any socket is opened.


def files(folder, role="service", **changes):
    return {"ca": f"{folder}/ca.crt", "cert": f"{folder}/{role}.crt", "key": f"{folder}/{role}.key"} | changes


def serve(mesh, config, *arguments, **options):
    """Start a service that shares no state folder with the mesh."""
    (mesh.folder / "apart.yaml").write_text(json.dumps(config))
    return mesh.spawn("serve", *arguments, "--config", "apart.yaml", "--state-dir", "apart", **options)


def is_healthy(address):
    with grpc.insecure_channel(address, CLIENT_OPTIONS) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.RpcError:
            return False
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def ask(channel, token):
    with channel:
        try:
            metadata = [("authorization", f"Bearer {token}")]
            StatusServiceStub(channel).GetStatus(GetStatusRequest(), metadata=metadata, timeout=10)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def internal(mesh, address, shown):
    pair = [(mesh.folder / f"{shown}.{kind}").read_bytes() for kind in ("key", "crt")] if shown else []
    credentials = grpc.ssl_channel_credentials((mesh.folder / "certs/ca.crt").read_bytes(), *pair)
    return grpc.secure_channel(address, credentials, [*CLIENT_OPTIONS, expecting(SERVICE_NAME)])


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A mesh whose one cluster has an agent with only ca.crt and the agents' certificate."""
    mesh, ports = Mesh(tmp_path_factory.mktemp("tls")), Ports()
    (mesh.folder / "printed.yaml").write_text(mesh.cli("certs", "certs").stdout)
    _cert_set.make_set(mesh.folder / "other", [])
    agent, mesh.health = ports.any(), ports.any()
    tls = load_config(mesh.folder / "printed.yaml").tls.model_dump(by_alias=True)
    mesh.config = {"tls": tls, "remoteClusters": {"far": {"address": agent}}}
    config = {"tls": files("certs", "agent"), "clusters": [FAR]}
    serve(mesh, config, "agent", "--listen", agent, "--health-listen", mesh.health)
    try:
        mesh.up()
        mesh.services = json.loads((mesh.state_dir / "mesh.yaml").read_text())["services"] | {"agent": agent}
        yield mesh
    finally:
        mesh.close()
        for claim in ports.claims:
            claim.close()


@pytest.fixture
def idle(tmp_path):
    mesh = Mesh(tmp_path)
    yield mesh
    mesh.close()


def test_a_job_runs_over_tls_with_no_client_settings(secure):
    assert secure.cli("run", "--", "echo", "sealed").stdout == "sealed\n"


def test_health_has_a_port_without_tls_that_serves_nothing_else(secure):
    assert is_healthy(secure.health)
    assert ask(grpc.insecure_channel(secure.health, CLIENT_OPTIONS), BY_CERTIFICATE) == "UNIMPLEMENTED"


@pytest.mark.parametrize("service", ["sampler", "decision", "commit", "agent"])
def test_only_a_services_certificate_calls_an_internal_service(secure, service):
    address = secure.services[service]
    assert ask(internal(secure, address, "certs/service"), BY_CERTIFICATE) == "OK"
    for shown in (None, "certs/public", "certs/agent", "other/service"):
        assert ask(internal(secure, address, shown), BY_CERTIFICATE) == "UNAVAILABLE", shown
    assert ask(internal(secure, address, "certs/service"), secure.token) == "UNAUTHENTICATED"
    assert not is_healthy(address)


def test_submit_does_not_pass_for_a_service_or_take_one_for_a_user(secure):
    assert ask(internal(secure, secure.address, "certs/service"), secure.token) == "UNAVAILABLE"
    with (
        berth.Client(secure.address, token=BY_CERTIFICATE, ca_file=secure.folder / "certs/ca.crt") as client,
        pytest.raises(berth.BerthError, match="the call was refused"),
    ):
        client.clusters()


def test_clients_fail_over_between_addresses(secure, monkeypatch):
    ports = Ports()
    addresses = f"{ports.any()}, {ports.any()},{secure.address}"
    monkeypatch.setattr("random.choice", lambda choices: choices[0])
    monkeypatch.setenv("BERTH_CA_FILE", str(secure.folder / "certs/ca.crt"))

    async def awaiting():
        async with berth.AsyncClient(addresses, token=secure.token) as client:
            return await client.clusters()

    with berth.Client(addresses, token=secure.token) as client:
        assert [each.name for each in (*client.clusters(), *asyncio.run(awaiting()))] == ["far", "far"]
    for claim in ports.claims:
        claim.close()


@pytest.mark.parametrize(
    ("target", "ca", "words"),
    [
        ("submit", None, "If it has TLS, set BERTH_CA_FILE"),
        ("submit", "other/ca.crt", "not trusted here. Set BERTH_CA_FILE"),
        ("submit", "certs/ca.key", "holds no certificate"),
        ("submit", "absent.crt", "cannot read"),
        ("health", "certs/ca.crt", "If it has no TLS, unset BERTH_CA_FILE"),
        ("sampler", "certs/ca.crt", "--host 127.0.0.1"),
    ],
)
def test_a_failed_handshake_says_what_to_set(secure, target, ca, words):
    address = secure.services.get(target, secure.health)
    with (
        berth.Client(address, token="t", ca_file=ca and secure.folder / ca, retry_seconds=0) as client,
        pytest.raises(berth.BerthError, match=words),
    ):
        client.clusters()


def test_a_client_uses_tls_off_loopback_unless_told_not_to(monkeypatch):
    monkeypatch.delenv("BERTH_CA_FILE", raising=False)
    assert Locator(OFF_LOOPBACK, "t", None).find().trust is not None
    monkeypatch.setenv("BERTH_ALLOW_UNENCRYPTED_OFF_LOOPBACK", "true")
    assert Locator(OFF_LOOPBACK, "t", None).find().trust is None


def test_a_service_never_dials_off_loopback_unencrypted(monkeypatch, caplog):
    dialled = []
    monkeypatch.setattr(grpc.aio, "insecure_channel", lambda address, **_: dialled.append(address))
    Channels("t").to(OFF_LOOPBACK)
    assert OFF_LOOPBACK not in dialled
    assert "allowUnencryptedOffLoopback" in caplog.text
    Channels("t", loopback_only=False).to(OFF_LOOPBACK)
    assert OFF_LOOPBACK in dialled


@pytest.mark.parametrize(
    ("config", "options"),
    [({}, ["--listen", OFF_LOOPBACK]), ({"remoteClusters": {"far": {"address": OFF_LOOPBACK}}}, [])],
)
def test_a_service_does_not_start_off_loopback_without_tls(idle, config, options):
    process = serve(idle, config, "sampler", *options)
    assert "allowUnencryptedOffLoopback" in process.communicate(timeout=60)[1]
    assert process.returncode == 1


def test_without_tls_a_variable_shares_the_service_token(idle):
    ports, token = Ports(), "a-token-that-both-sides-know"
    address = ports.any()
    serve(idle, {}, "sampler", "--listen", address, env={"BERTH_SERVICE_TOKEN": token})
    wait_until(lambda: is_healthy(address), interval=0.2)
    ports.claims[0].close()
    own = (idle.folder / "apart/service-token").read_text().strip()
    answers = [ask(grpc.insecure_channel(address, CLIENT_OPTIONS), each) for each in (token, own, BY_CERTIFICATE)]
    assert answers == ["OK", "UNAUTHENTICATED", "UNAUTHENTICATED"]


def test_certs_again_keeps_the_keys_and_adds_hosts(tmp_path):
    first = _cert_set.make_set(tmp_path, ["one.example"])
    kept = {file: file.read_bytes() for file in (*tmp_path.glob("*.key"), tmp_path / "ca.crt")}
    second = _cert_set.make_set(tmp_path, ["Two.example", "10.0.0.1"])
    assert {file: file.read_bytes() for file in kept} == kept
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*.key")] == [0o600] * 4
    assert set(hosts_of(second)) == {*hosts_of(first), "two.example", "10.0.0.1"}
    assert is_issued_by(second, x509.load_pem_x509_certificate(kept[tmp_path / "ca.crt"]))
    (tmp_path / "ca.key").unlink()
    with pytest.raises(InputError, match=r"ca\.key is missing"):
        _cert_set.make_set(tmp_path, [])


@pytest.mark.parametrize("host", [SERVICE_NAME, "*.berth.internal", "one.example:7443", ""])
def test_a_bad_host_is_refused(tmp_path, host):
    with pytest.raises(InputError, match="--host"):
        _cert_set.make_set(tmp_path, [host])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (files("absent"), "tls.ca: cannot read"),
        (files("a", cert="a/service.key"), "holds no certificate"),
        (files("a", key="a/service.crt"), "holds no PEM private key"),
        (files("a", key="a/agent.key"), "is not the key of"),
        (files("a", ca="old/ca.crt"), "was not issued by"),
        (files("a", "public"), "is not a service's certificate"),
        (files("a", "agent"), "can only serve"),
        (files("a", publicCert="old/public.crt", publicKey="old/public.key"), "tls.publicCert: .* expired on"),
        (files("old"), "tls.cert: .* expired on"),
    ],
)
def test_bad_files_are_explained(tmp_path, monkeypatch, given, words):
    _cert_set.make_set(tmp_path / "a", [])
    monkeypatch.setattr(_cert_set, "_LIFE", timedelta(0))
    _cert_set.make_set(tmp_path / "old", [])
    with pytest.raises(InputError, match=words):
        load_credentials(Tls.model_validate(given, context={"folder": tmp_path}), "submit")


@pytest.mark.parametrize(
    "text", ["ledger: 271828", "ledger:postgresql://u:271828@db/x", "defaultPool: postgres://u:271828@db/x"]
)
def test_a_configuration_error_hides_the_database_password(tmp_path, text):
    (tmp_path / "berth.yaml").write_text(text)
    with pytest.raises(InputError) as caught:
        load_config(tmp_path / "berth.yaml")
    assert "271828" not in str(caught.value).replace(str(tmp_path), "")


def test_off_loopback_the_console_has_tls_and_needs_no_key_of_the_services(secure):
    address, health = free_addresses(2)
    port = address.rpartition(":")[2]
    url, public = f"https://localhost:{port}", {"publicCert": "certs/public.crt", "publicKey": "certs/public.key"}
    config = {"tls": files("certs", "absent", **public), "services": {"submit": secure.address}, "consoleUrl": url}
    (secure.folder / "console.yaml").write_text(json.dumps(config))
    options = ["--config", "console.yaml", "--state-dir", "console", "--health-listen", health]
    # Berth does not take this short form of 127.0.0.1 for loopback.
    console = secure.spawn("serve", "console", *options, "--listen", f"127.1:{port}")
    wait_until(lambda: console.poll() is not None or is_healthy(health))
    assert console.poll() is None, console.stderr.read()

    trust = Trust((authority := secure.folder / "certs/ca.crt").read_bytes())
    _, code = console_link._post(url, Endpoint(secure.address, secure.token, trust))
    visitor = Visitor(url, ssl.create_default_context(cafile=authority))
    cookie = visitor.open(f"/sign-in/link?code={code}").cookie
    assert (cookie.startswith("__Host-"), "; Secure" in cookie) == (True, True)
    assert "Administration" in visitor.open("/nowhere").text
    assert [file.name for file in (secure.folder / "console").iterdir()] == ["console"]
    console.terminate()
    assert console.wait(30) == 0
