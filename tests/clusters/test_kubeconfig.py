"""Berth and the real kubectl read the same kubeconfig, and the API server says whom it takes each for."""

import functools
import json
import select
import socket
import socketserver
import subprocess
import threading

import pytest
import uvloop

from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.credentials import load_credentials
from berth_connectors.kubernetes.client.proxies import choose_proxy, is_exempt
from berth_core.errors import InputError
from tests.support.kubernetes import programs

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv("KUBECONFIG", "config")
    return tmp_path


@pytest.fixture
def write(control_plane, folder):
    def write(path, *, name="test", cluster=None, user=None, **others):
        server = {"server": f"https://127.0.0.1:{control_plane.port}"}
        server["certificate-authority"] = str(control_plane.certificate)
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": server | (cluster or {})}],
            "users": [{"name": name, "user": {"token": control_plane.token} | (user or {})}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(content | others))

    return write


@pytest.fixture
def proxy(control_plane):
    """An HTTP proxy that leads to the API server, whatever it is asked for."""

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            server.asked.append(self.rfile.readline().split()[1].decode())
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", control_plane.port)) as upstream:
                other = {self.connection: upstream, upstream: self.connection}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.asked, server.address = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def whoami():
    """Return the user that both are taken for."""

    async def ask():
        load = functools.partial(load_credentials, None, None)
        api = Api(await load(), load)
        try:
            reply = await api.call("POST", REVIEWS, b"{}")
            assert reply.ok, reply.message
            return reply.body
        finally:
            await api.close()

    command = [programs.find("kubectl"), "auth", "whoami", "--output=json"]
    theirs = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    assert theirs.returncode == 0, theirs.stderr
    user = json.loads(uvloop.run(ask()))["status"]["userInfo"]
    assert user == json.loads(theirs.stdout)["status"]["userInfo"]
    return user


@pytest.mark.parametrize(
    ("paths", "winner"),
    [
        ("dev.conf:prod.conf", "dev"),
        ("prod.conf:dev.conf", "prod"),
        (":missing.conf::empty.conf:dev.conf:prod.conf:", "dev"),
        ("undecided.conf:prod.conf", "prod"),
        ("undecided.conf:dev.conf", "namesake"),
        ("~/dev.conf:prod.conf", "prod"),
    ],
)
def test_the_first_file_that_sets_a_value_wins(write, folder, monkeypatch, paths, winner):
    for name in ("dev", "prod"):
        write(f"{name}.conf", name=name, user={"as": name})
    write("undecided.conf", name="dev", user={"as": "namesake"}, **{"current-context": ""})
    (folder / "empty.conf").touch()
    monkeypatch.setenv("KUBECONFIG", paths)
    assert whoami()["username"] == winner


@pytest.mark.parametrize("credential", ["tokenFile", "exec"])
def test_a_path_is_relative_to_the_file_that_holds_it(write, folder, monkeypatch, control_plane, credential):
    version = "client.authentication.k8s.io/v1"
    users = {
        "tokenFile": {"token": "stale", "tokenFile": "token"},
        "exec": {"token": "", "exec": {"apiVersion": version, "command": "./plugin", "interactiveMode": "Never"}},
    }
    write("clusters/config", cluster={"certificate-authority": "ca.crt"}, users=[])
    write("users/config", user=users[credential], clusters=None)
    (folder / "clusters/ca.crt").write_text(control_plane.certificate.read_text())
    (folder / "users/token").write_text(f"{control_plane.token}\n")
    reply = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": control_plane.token}}
    (folder / "users/plugin").write_text(f"#!/bin/sh\necho '{json.dumps(reply)}'\n")
    (folder / "users/plugin").chmod(0o700)
    monkeypatch.setenv("KUBECONFIG", "clusters/config:users/config")
    assert whoami()["username"] == "admin"


def test_every_field_of_an_impersonation_is_sent(write):
    extra = {"example.com/team": ["a", "b"]}
    write("config", user={"as": "ada", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": extra})
    assert whoami() == {"username": "ada", "uid": "7", "groups": ["x", "y", "system:authenticated"], "extra": extra}


def test_no_credential_is_sent_in_the_clear(write, control_plane):
    write("config", cluster={"server": f"http://127.0.0.1:{control_plane.port}"})
    assert uvloop.run(load_credentials(None, None)).authorization == ""


def test_the_environments_proxy_and_the_tls_server_name_are_used(write, proxy, monkeypatch, control_plane):
    server = f"api.localhost:{control_plane.port}"  # The certificate does not have this name.
    write("config", cluster={"server": f"https://{server}", "tls-server-name": "localhost"})
    monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    monkeypatch.setenv("https_proxy", f"socks5://{proxy.address}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8,.api.localhost,api.localhost:1,pi.localhost")
    assert whoami()["username"] == "admin"
    assert proxy.asked.count(server) >= 2
    monkeypatch.setenv("NO_PROXY", "*.localhost")
    assert choose_proxy(f"https://{server}", None) is None


@pytest.mark.parametrize("in_kubeconfig", [True, False])
def test_only_the_kubeconfigs_proxy_is_used_for_loopback(write, proxy, monkeypatch, in_kubeconfig):
    write("config", cluster={"proxy-url": f"http://{proxy.address}" if in_kubeconfig else ""})
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
    monkeypatch.setenv("NO_PROXY", "*" if in_kubeconfig else "")
    assert whoami()["username"] == "admin"
    assert len(proxy.asked) >= 2 if in_kubeconfig else not proxy.asked


@pytest.mark.parametrize(
    ("host", "exempting", "others"),
    [
        ("127.1.2.3", ["127.0.0.0/8", "x, 127.1.2.9/24 ", "127.1.2.3", "127.1.2.3:443", "x,*"],
         ["", "127.2.0.0/16", "127.1.2.3:80", "2.3", "127.1.2.3/99", "::1/128"]),
        ("::1", ["::1", "::1/128", "[::1]:443"], ["[::1]:80", "127.0.0.0/8"]),
        ("a.b.localhost", ["a.b.localhost", "B.localhost", ".b.localhost", "*.b.localhost:443"],
         [",", ".a.b.localhost", "host", "b.localhost:80", "127.0.0.0/8"]),
    ],
)  # fmt: skip
def test_no_proxy_takes_networks_addresses_domains_and_ports(host, exempting, others):
    assert [each for each in exempting + others if is_exempt(host, 443, each)] == exempting


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"cluster": {"proxy-url": "socks5://me:secret@127.0.0.1:1"}}, "proxy-url is a socks5:// proxy"),
        ({"cluster": {"server": "https://api.localhost"}}, "HTTPS_PROXY is a socks5h:// proxy"),
        ({"cluster": {"server": "127.0.0.1:1"}}, "a server that is not a URL"),
        ({"user": {"auth-provider": {"name": "azure"}}}, 'auth-provider "azure"'),
        ({"user": {"as-groups": ["x"]}}, 'but no "as"'),
        ({"user": {"as": "a\nb"}}, "not one line of text"),
    ],
)
def test_what_berth_cannot_do_is_refused_by_name(write, monkeypatch, entries, words):
    write("config", **entries)
    monkeypatch.setenv("HTTPS_PROXY", "socks5h://me:secret@127.0.0.1:1")
    with pytest.raises(InputError, match=words) as caught:
        uvloop.run(load_credentials(None, None))
    assert "secret" not in str(caught.value)
