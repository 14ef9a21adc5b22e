"""What both kinds of cluster offer: credentials and clients."""

import json
import secrets
import subprocess
from pathlib import Path

from tests.support.kubernetes import programs
from tests.support.kubernetes.api import Api
from tests.support.mesh import wait_until

START_SECONDS = 150


class Cluster:
    """A context manager. Subclasses have `_start` and `close`.

    Entering raises CannotRunError where something is not installed. Every daemon logs to `folder`.
    """

    PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler", "kubectl", "openssl", "setpriv")

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.certificate = self.folder / "server.crt"
        self.key = self.folder / "server.key"
        self.token = secrets.token_hex(16)

    def __enter__(self):
        programs.require(*self.PROGRAMS)
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def kubeconfig_for(self, token=None, *, port=None, user=None):
        """Write a kubeconfig and return its path. `user` is a whole entry in place of a token; `port`, a proxy's."""
        server = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": str(self.certificate)}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": user or {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.folder / f"{secrets.token_hex(4)}.kubeconfig"
        path.touch(mode=0o600)
        path.write_text(json.dumps(content))
        return path

    def kubectl(self, *arguments, input="", check=True, timeout=90):
        """Run kubectl as the administrator, and return its CompletedProcess with text output."""
        command = [programs.find("kubectl"), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache"]
        result = subprocess.run(
            [*command, *map(str, arguments)], input=input, capture_output=True, text=True, timeout=timeout
        )
        assert not check or result.returncode == 0, f"kubectl {arguments} exited {result.returncode}: {result.stderr}"
        return result

    def _make_credentials(self, port):
        self.port = port
        self.key.touch(mode=0o600)
        programs.run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", self.key)
        programs.run(
            *("openssl", "req", "-x509", "-key", self.key, "-out", self.certificate, "-subj", "/CN=localhost"),
            *("-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:kubernetes.default.svc"),
            *("-addext", "keyUsage=digitalSignature,keyCertSign"),
        )
        tokens = self.folder / "tokens.csv"
        tokens.touch(mode=0o600)
        tokens.write_text(f"{self.token},admin,admin,system:masters\n")
        self.kubeconfig = self.kubeconfig_for(self.token)
        self.api = Api(port, self.certificate, self.token)

    def _wait_for(self, condition, process):
        try:
            wait_until(lambda: process.poll() is not None or condition(), START_SECONDS, interval=0.1)
            assert process.poll() is None, f"a daemon exited {process.returncode}"
        except AssertionError as error:
            raise AssertionError(f"the cluster did not start: {error}\n{programs.ends_of_logs(self.folder)}") from None
