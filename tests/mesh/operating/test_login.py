"""`berth login` and what follows it, against a real provider and a mesh with TLS."""

import asyncio
import dataclasses
import json
import re
import shutil
import socket
import ssl
import stat
import subprocess
import threading
import urllib.error
import urllib.request
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import yaml

import berth
from berth._sign_in import flows, login
from berth._sign_in import provider as provider_calls
from berth._sign_in.kept import SignIn, SignInFile
from tests.support.mesh import Mesh, wait_until
from tests.support.oidc_provider import CLIENT, OidcProvider

UNSET = dict.fromkeys(("SSH_CONNECTION", "SSH_TTY", "DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "BERTH_TEAM"), "")


@pytest.fixture(scope="module")
def provider():
    with OidcProvider(groups={"ada": ["vision", "speech"], "bo": ["speech"]}) as provider:
        yield provider


@pytest.fixture(scope="module")
def mesh(provider, tmp_path_factory):
    mesh = Mesh(tmp_path_factory.mktemp("mesh"))
    mesh.config = yaml.safe_load(mesh.cli("certs", "certs").stdout) | {
        "clusters": [{"name": "here", "connector": "local"}],
        "oidc": {"issuer": provider.issuer, "clientId": CLIENT},
        "teams": {"vision": {"groups": ["vision"]}, "speech": {"groups": ["speech"]}},
    }
    with mesh:
        yield mesh


class Laptop:
    """A person's machine, with no mesh and no variables of Berth's. The test's own clients run on it too."""

    def __init__(self, mesh, provider, folder, monkeypatch):
        self.mesh, self.provider = mesh, provider
        self.ca_file = Path(shutil.copy(mesh.folder / "certs/ca.crt", folder))
        self.env = UNSET | {"XDG_CONFIG_HOME": str(folder), "XDG_STATE_HOME": str(folder), "BERTH_STATE_DIR": ""}
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        self.file = SignInFile(mesh.address)

    def cli(self, *arguments, check=True, **env):
        return self.mesh.cli(*arguments, check=check, env=self.env | env)

    def whoami(self, **env):
        return json.loads(self.cli("whoami", "-o", "json", **env).stdout)

    def begin(self, *arguments, **env):
        """Start `berth login`, and return it with the page that it shows."""
        env = self.env | {"BERTH_CA_FILE": str(self.ca_file)} | env
        process = self.mesh.spawn("login", *arguments, env=env, stdin=subprocess.PIPE)
        said = []
        for line in process.stderr:
            if page := re.fullmatch(r"  (http\S+)\n", line):
                return process, page[1]
            said.append(line)
        raise AssertionError(said)

    def login(self, name, *arguments, **env):
        process, page = self.begin(self.mesh.address, *arguments, **{"BROWSER": "true"} | env)
        self.provider.browse(page, name)
        return finish(process)

    def change(self, **values):
        self.file.write(dataclasses.replace(self.file.read(), **values))

    def expire(self, **values):
        self.change(id_token=self.provider.signed("ada", exp=1), **{"refresh_at": 0.0, "expires_at": 0.0} | values)


def finish(process):
    return process.wait(60), process.stdout.read() + process.stderr.read()


@pytest.fixture
def laptop(mesh, provider, tmp_path, monkeypatch, _own_state_folder):
    yield Laptop(mesh, provider, tmp_path, monkeypatch)
    provider.set(down=False, device_flow=True, token_seconds=3600, secret="")


@pytest.fixture
def ada(laptop):
    status, said = laptop.login("ada")
    assert status == 0, said
    return laptop


def test_after_a_sign_in_with_a_browser_commands_and_clients_need_no_variables(laptop, provider, mesh, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/draft && mv {tmp_path}/draft {tmp_path}/opened\n')
    browser.chmod(0o755)
    process, page = laptop.begin(mesh.address, "--team", "speech", BROWSER=str(browser))
    wait_until((tmp_path / "opened").exists)
    assert (tmp_path / "opened").read_text().strip() == page
    assert all(part in page for part in ("code_challenge_method=S256", "&state=", "&nonce="))
    back = provider.browse(page, "ada", come_back=False)
    with pytest.raises(urllib.error.HTTPError, match="400"):  # It goes on waiting for the right state.
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(back.replace("state=", "state=x"))
    assert "return to the terminal" in provider.browse(back, "ada")
    status, said = finish(process)
    assert (status, said.splitlines()[0]) == (0, f"signed in to {mesh.address} as ada@example.org, working as speech")
    assert stat.S_IMODE(laptop.file.path.stat().st_mode) == 0o600

    laptop.ca_file.unlink()
    assert laptop.cli("run", "--", "echo", "hello").stdout == "hello\n"
    who = laptop.whoami()
    assert who.pop("expire_time")
    person = {"person": "ada@example.org", "teams": ["vision", "speech"], "token": "sign-in", "source": "sign-in"}
    assert who == person | {"user": "speech", "admin": False, "address": mesh.address}
    assert laptop.whoami(BERTH_TEAM="vision")["user"] == "vision"
    assert 'sign-in, from "berth login"' in laptop.cli("whoami").stdout
    with berth.Client() as client, berth.Client(team="vision") as other:
        assert (client.whoami().user, other.whoami().user) == ("speech", "vision")

    # The next sign-in remembers the authority and the team.
    assert "working as speech" in laptop.login("ada", BERTH_CA_FILE="")[1]


def test_over_ssh_the_device_flow_signs_in_unless_the_person_declines(laptop, provider, mesh):
    ssh = {"SSH_CONNECTION": "a", "DISPLAY": ":0"}
    (declined, first), (agreed, second) = laptop.begin(mesh.address, **ssh), laptop.begin(mesh.address, "--device")
    assert "user_code=" in first
    provider.browse(first, "ada", agree=False)
    provider.browse(second, "bo")
    status, said = finish(declined)
    assert (status, "access_denied" in said) == (1, True)
    assert finish(agreed)[0] == 0
    laptop.expire()
    assert laptop.whoami()["person"] == "bo@example.org"


def test_with_no_device_flow_the_last_address_can_be_pasted(laptop, provider, mesh):
    provider.set(device_flow=False)
    process, page = laptop.begin(mesh.address, SSH_CONNECTION="a")
    process.stdin.write(f"a slip\n{provider.browse(page, 'ada', come_back=False)}\r\n")
    process.stdin.flush()
    status, said = finish(process)
    assert (status, "Paste the whole address" in said, laptop.file.path.exists()) == (0, True, True)


def test_a_person_whom_the_mesh_refuses_is_told_why_and_nothing_is_kept(laptop):
    status, said = laptop.login("bo", "--team", "vision")
    assert (status, "vision" in said, laptop.file.path.exists()) == (1, True, False)


def test_what_is_given_explicitly_comes_before_a_sign_in_which_goes_to_no_other_address(ada, mesh, tmp_path):
    token = mesh.cli("token", "create", "visitor").stdout.strip()
    who = ada.whoami(BERTH_ADDRESS=mesh.address, BERTH_TOKEN=token, BERTH_CA_FILE=str(ada.ca_file))
    assert (who["user"], who["person"], who["source"], who["expire_time"]) == ("visitor", None, "environment", None)
    assert mesh.client().whoami().source == "state-folder"
    with berth.Client(mesh.address) as client:
        assert client.whoami().source == "sign-in"
    with berth.Client(mesh.address, token=token, ca_file=ada.ca_file) as client:
        assert client.whoami().source == "argument"
    with pytest.raises(berth.BerthError, match="there is no token for localhost"):
        berth.Client(mesh.address.replace("127.0.0.1", "localhost")).whoami()


def test_a_program_that_names_a_state_folder_never_reaches_the_mesh_of_a_sign_in(ada, tmp_path, monkeypatch):
    monkeypatch.setenv("BERTH_STATE_DIR", str(tmp_path / "never-started"))
    with berth.Client() as client, pytest.raises(berth.UnavailableError, match="not running"):
        client.whoami()


def test_a_mesh_that_does_not_answer_is_said_to_be_that_of_the_sign_in(ada):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        moved = SignInFile(f"127.0.0.1:{closed.getsockname()[1]}")
        moved.write(dataclasses.replace(ada.file.read(), address=moved.address))
        moved.make_latest()
        with berth.Client(retry_seconds=0) as client, pytest.raises(berth.UnavailableError, match="berth logout"):
            client.whoami()


def test_a_running_program_does_not_become_whoever_signs_in_next(ada):
    ada.change(id_token=ada.provider.signed("ada", exp=1))
    with berth.Client() as client:
        assert not client._transport.contact.locator.session.is_due()  # It has read the file.
        status, said = ada.login("bo", BERTH_TEAM="vision")
        assert (status, "until you unset BERTH_TEAM" in said) == (0, True)
        with pytest.raises(berth.AccessDeniedError, match="someone else has signed in"):
            client.whoami()


def test_a_repository_of_settings_does_not_take_in_a_sign_in(ada, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert subprocess.check_output(["git", "-C", tmp_path, "ls-files", "-o", "--exclude-standard", "berth"]) == b""


def test_a_provider_may_demand_one_port_and_a_clients_secret(laptop, provider, mesh, monkeypatch):
    def ask(*arguments, real=login._ask):
        reply = real(*arguments)
        if arguments[1] == "GetSignIn":
            reply.client_secret = secret
        return reply

    said, secret = [], "wrong"
    provider.set(secret="open")
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setenv("BERTH_CA_FILE", str(laptop.ca_file))
    monkeypatch.setattr(login, "_ask", ask)
    monkeypatch.setattr(flows.webbrowser, "open", lambda page: provider.browse(page, "ada"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            "Give another --port"
            in laptop.cli(
                "login", mesh.address, "--port", port, check=False, BROWSER="true", BERTH_CA_FILE=str(laptop.ca_file)
            ).stderr
        )
    with pytest.raises(berth.AccessDeniedError, match=r"invalid_client.*oidc\.publicClientSecret"):
        login.log_in(mesh.address, None, device=False, port=port, tell=said.append)
    secret = "open"
    login.log_in(mesh.address, None, device=False, port=port, tell=said.append)
    assert f"127.0.0.1%3A{port}%2Fcallback" in said[-1]
    laptop.expire()
    with berth.Client() as client:
        assert client.whoami().person == "ada@example.org"
    assert login.log_out("", pytest.fail) == mesh.address


def test_processes_and_threads_that_share_a_refresh_token_use_it_once(ada, provider, mesh):
    ada.expire()
    before, people = provider.requests()["/token"], []
    with berth.Client() as client:
        threads = [threading.Thread(target=lambda: people.append(client.whoami().person)) for _ in range(4)]
        with ada.file.locked():
            processes = [mesh.spawn("whoami", env=ada.env) for _ in range(3)]
            for thread in threads:
                thread.start()
        assert [finish(process)[0] for process in processes] == [0] * 3
        for thread in threads:
            thread.join()
    assert (people, provider.requests()["/token"] - before) == (["ada@example.org"] * 4, 1)


def test_a_token_that_is_refused_is_refreshed_and_so_a_rotation_of_keys_goes_unnoticed(ada, provider):
    kept = ada.file.read()
    provider.rotate_keys()
    with berth.Client(ada.mesh.address, token=provider.signed("bo"), ca_file=ada.ca_file) as client:
        client.whoami()  # Now Submit has dropped the old key.
    with berth.Client(retry_seconds=0) as client:
        assert client.whoami().person == "ada@example.org"
    assert ada.file.read().refresh_token != kept.refresh_token


def test_the_asyncio_client_refreshes_while_its_loop_runs(ada):
    async def ask():
        async with berth.AsyncClient(team="speech") as client:
            with ada.file.locked():
                calls = asyncio.gather(client.whoami(), client.whoami())
                for _ in range(100):  # A refresh on the loop would wait for this lock, and fail.
                    await asyncio.sleep(0)
            return [who.user for who in await calls]

    ada.expire()
    assert asyncio.run(ask()) == ["speech"] * 2
    ada.expire(refresh_at=4e9, expires_at=4e9)  # As after the clock was set back.
    assert asyncio.run(ask()) == ["speech"] * 2


def test_a_stream_that_resumes_after_its_token_has_expired_takes_a_new_one(ada, provider, mesh, tmp_path):
    provider.set(token_seconds=3)
    ada.expire()
    script = 'echo first; until [ -e "$0" ]; do sleep 0.05; done; echo second'
    with berth.Client() as client, berth.Executor(client=client) as executor:
        job = client.submit(berth.JobSpec(["sh", "-c", script, tmp_path / "gate"]))
        chunks = client.logs(job, follow=True)
        assert next(chunk.data for chunk in chunks if chunk.data) == b"first\n"
        provider.set(token_seconds=3600)
        with berth.Client(mesh.address, token=ada.file.read().id_token, ca_file=ada.ca_file) as stale:
            wait_until(lambda: is_refused(stale), interval=0.2)
        ada.expire(refresh_at=4e9, expires_at=4e9)
        assert ada.cli("exec", job, "--", "echo", "inside").stdout == "inside\n"
        mesh.kill("submit")
        (tmp_path / "gate").touch()
        assert b"".join(chunk.data for chunk in chunks) == b"second\n"
        assert executor.submit(pow, 2, 5).result(60) == 32


def is_refused(client):
    try:
        client.whoami()
    except berth.AccessDeniedError:
        return True


def test_a_provider_that_is_down_signs_nobody_out(ada, provider):
    provider.set(down=True)
    ada.change(refresh_at=0.0)
    assert ada.whoami()["user"] == "vision"
    ada.expire()
    assert "provider did not answer" in ada.cli("whoami", check=False).stderr
    provider.set(down=False)
    assert ada.whoami()["user"] == "vision"


def test_logout_revokes_the_refresh_token_and_removes_what_was_kept(ada, mesh):
    kept = ada.file.read()
    assert ada.cli("logout").stdout == f"signed out of {mesh.address}\n"
    assert {file.name for file in ada.file.path.parent.iterdir()} <= {"lock", ".gitignore"}
    assert "not running" in ada.cli("whoami", check=False).stderr
    assert "not signed in" in ada.cli("logout").stdout
    with pytest.raises(provider_calls.RefusalError, match="invalid_grant"):
        provider_calls.post(kept, kept.token_endpoint, grant_type="refresh_token", refresh_token=kept.refresh_token)

    ada.file.write(kept)  # As a copy from a backup would be.
    ada.expire()
    with (
        berth.Client(mesh.address) as client,
        pytest.raises(berth.AccessDeniedError, match='Run "berth login') as error,
    ):
        client.whoami()
    assert error.value.reason == "SIGN_IN_EXPIRED"


def test_a_damaged_file_is_named_and_a_sign_in_or_out_mends_it(ada):
    whole = ada.file.path.read_bytes()
    ada.file.path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    assert ada.file.read().id_token
    for content in (b"", whole[:50], b"[]", b"\xff\x00", whole.replace(b'"team": ""', b'"team": 1')):
        ada.file.path.write_bytes(content)
        with berth.Client() as client, pytest.raises(berth.AccessDeniedError, match=r'is damaged\. Run "berth login'):
            client.whoami()
    assert ada.login("ada")[0] == 0
    ada.file.path.write_bytes(b"")
    assert "not revoked" in ada.cli("logout").stderr
    assert not ada.file.path.exists()


def test_a_provider_with_https_is_checked_against_the_authority_that_the_mesh_names(mesh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    certs, context = mesh.folder / "certs", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certs / "public.crt", certs / "public.key")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        issuer = f"https://127.0.0.1:{server.server_port}"
        Path(".well-known").mkdir()
        Path(".well-known/openid-configuration").write_text(json.dumps({"issuer": issuer, "token_endpoint": issuer}))
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            with pytest.raises(berth.UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
                provider_calls.discover(SignIn("", issuer=issuer))
            trusting = SignIn("", issuer=issuer, provider_ca_pem=(certs / "ca.crt").read_text())
            assert provider_calls.discover(trusting) == {"token_endpoint": issuer}
        finally:
            server.shutdown()
