import subprocess
import sys

from tests.support.mesh import wait_until
from tests.support.ports import free_address


def health(address):
    return subprocess.run([sys.executable, "-m", "berth", "health", address], capture_output=True, text=True)


def test_health_follows_a_service(tmp_path):
    address = free_address()
    (tmp_path / "berth.yaml").write_text("services: {sampler: [], decision: [], commit: []}")
    options = ["--config", tmp_path / "berth.yaml", "--state-dir", tmp_path, "--health-listen", address]
    with subprocess.Popen([sys.executable, "-m", "berth", "serve", "sampler", "--listen=127.0.0.1:0", *options]) as run:
        try:
            wait_until(lambda: health(address).stdout == "serving\n", interval=0.3)
        finally:
            run.terminate()
    stopped = health(address)
    assert stopped.returncode != 0
    assert f"nothing answers health checks at {address}" in stopped.stderr


def test_health_refuses_what_is_no_address():
    assert "write HOST:PORT" in health("7440").stderr
