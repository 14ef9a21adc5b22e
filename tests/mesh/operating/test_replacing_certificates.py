"""Running services take up new TLS files, and a new authority, with no restart."""

import asyncio
import contextlib
import json
import shutil
import threading
import time

import grpc

import berth
from berth._cert_set import authorities_in
from berth.supervisor.ports import Ports
from berth_api.v1.status_pb2 import GetStatusRequest
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_runtime.config.loader import load_config
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS, SERVICE_NAME, expecting
from berth_runtime.rpc.service_auth import BY_CERTIFICATE
from berth_runtime.rpc.tls import name_of
from tests.faults.rig.relay import Relay
from tests.support.doctor import Report
from tests.support.joined import JoinedAgent
from tests.support.mesh import Mesh, wait_until
from tests.support.prometheus import metrics_address, scrape
from tests.support.sharing import work
from tests.support.simulated import reach, simulated

SERVICES = ("submit", "sampler", "decision", "commit", "rebalancer")
NODES = [("node", {"cpu": 8})]


@contextlib.contextmanager
def relay_to(address):
    """Yield an address, and a function that cuts every connection to it."""
    loop = asyncio.new_event_loop()
    relay = loop.run_until_complete(Relay("", int(address.split(":")[1])).__aenter__())
    (thread := threading.Thread(target=loop.run_forever)).start()

    async def cut():
        assert relay.links
        relay.reset()

    try:
        yield relay.address, lambda: asyncio.run_coroutine_threadsafe(cut(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(relay.__aexit__(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def mount(certs, folder, version):
    """Update an agent's files as Kubernetes does a Secret's."""
    shutil.copytree(certs, folder / version)
    (folder / "..new").symlink_to(version)
    (folder / "..new").replace(folder / "..data")
    for name in ("ca.crt", "agent.crt", "agent.key"):
        if not (folder / name).exists():
            (folder / name).symlink_to(f"..data/{name}")


def admits(address, trusted, shown):
    files = (trusted / "ca.crt", shown / "service.key", shown / "service.crt")
    credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
    with grpc.secure_channel(address, credentials, [*CLIENT_OPTIONS, expecting(SERVICE_NAME)]) as channel:
        try:
            metadata = [("authorization", f"Bearer {BY_CERTIFICATE}")]
            return bool(StatusServiceStub(channel).GetStatus(GetStatusRequest(), metadata=metadata, timeout=30))
        except grpc.RpcError:
            return False


def trust_shown_by_doctor(mesh):
    return sorted(line for line in Report.of_command(mesh).all("ok", "certificate") if line.startswith("it trusts"))


def test_the_authority_is_replaced_while_jobs_run(tmp_path):
    mesh, ports, certs, secret = Mesh(tmp_path, metrics=True), Ports(), tmp_path / "certs", tmp_path / "secret"
    agent = ports.any()
    with contextlib.ExitStack() as stack:
        stack.callback(ports.claims[0].close)
        to_agent, cut_agent = stack.enter_context(relay_to(agent))
        stack.callback(mesh.close)
        (tmp_path / "printed.yaml").write_text(mesh.cli("certs", "certs").stdout)
        tls = load_config(tmp_path / "printed.yaml").tls.model_dump(by_alias=True)
        mesh.config = {"tls": tls, "remoteClusters": {"dialled": {"address": to_agent}}}
        mount(certs, secret, "first")
        files = {"ca": "secret/ca.crt", "cert": "secret/agent.crt", "key": "secret/agent.key"}
        config = {"tls": files, "clusters": [simulated(tmp_path, "dialled", NODES, labels={"site": "dialled"})]}
        (tmp_path / "dialled.yaml").write_text(json.dumps(config))
        log = stack.enter_context((tmp_path / "dialled.log").open("w"))
        mesh.spawn(
            "serve", "agent", "--config", "dialled.yaml", "--state-dir", "dialled", "--listen", agent, stderr=log
        )
        mesh.up()
        to_submit, cut_submit = stack.enter_context(relay_to(mesh.address))
        JoinedAgent(mesh, simulated(tmp_path, "joined", NODES, labels={"site": "joined"}), address=to_submit).ready()
        pids, services = mesh.pids(), json.loads((mesh.state_dir / "mesh.yaml").read_text())["services"]
        internal = [agent, *(services[name] for name in SERVICES[1:])]
        logs = [tmp_path / "dialled.log", *(mesh.state_dir / "logs" / f"{name}.log" for name in SERVICES)]
        user = stack.enter_context(berth.Client(to_submit, token=mesh.token, ca_file=certs / "ca.crt"))

        def start_jobs():
            ids = [user.submit(work("", cluster_selector=f"site={name}")) for name in ("dialled", "joined")]
            return [reach(user, job_id, "running") for job_id in ids]

        first = start_jobs()
        for step in ("add", "switch", "drop"):
            told = mesh.cli("certs", "certs", "--replace-authority", step).stderr
            mount(certs, secret, step)
            names = list(map(name_of, authorities_in(certs)))
            assert names[-1] in told
            held = f"trusts {' and '.join(names)}, with a certificate from {names[0 if step == 'add' else -1]}"
            wait_until(lambda held=held: all(json.dumps(held)[1:] in file.read_text() for file in logs), interval=0.1)
            lines = [f"it {held}"] * len(logs) + [f"it {held.partition(',')[0]}"]  # The last is the joined agent's.
            wait_until(lambda lines=lines: trust_shown_by_doctor(mesh) == sorted(lines), interval=0.5)
            cut_agent()
            cut_submit()
            start_jobs()
            for address in internal:
                assert admits(address, certs, shown=certs)
                assert admits(address, certs, shown=secret / "first") == (step != "drop")
                assert admits(address, secret / "first", shown=certs) == (step == "add")

        assert mesh.pids() == pids
        end = scrape(metrics_address(mesh, "submit"))["berth_certificate_expiry_timestamp_seconds", "cluster", "joined"]
        assert round((end - time.time()) / 86_400) == 30
        assert [user.get(job.id).runs for job in first] == [job.runs for job in first]
