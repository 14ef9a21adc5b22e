"""The `berth` command on a real terminal, and what every kind of cluster must do for it."""

import fcntl
import itertools
import os
import re
import secrets
import select
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor

import berth
from tests.support.mesh import wait_until


class Terminal:
    def __init__(self, mesh, *arguments, env=None):
        self._master, self._far_end = os.openpty()
        self.resize(30, 100)
        self._modes = termios.tcgetattr(self._far_end)
        self._unread = b""
        self.process = mesh.spawn(
            *arguments,
            env={"TERM": "vt220"} | (env or {}),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._far_end),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self._master)
        os.close(self._far_end)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def type(self, text):
        os.write(self._master, text.encode())

    def shows(self, pattern):
        if select.select([self._master], [], [], 0)[0]:
            self._unread += os.read(self._master, 4096)
        return re.search(pattern.encode(), self._unread)

    def expect(self, pattern):
        while not (found := re.search(pattern.encode(), self._unread)):
            assert select.select([self._master], [], [], 60)[0], f"no {pattern!r} in {self._unread!r}"
            self._unread += os.read(self._master, 4096)
        self._unread = self._unread[found.end() :]
        return found[found.lastindex or 0].decode()

    def exit_status(self):
        status = self.process.wait(60)
        assert termios.tcgetattr(self._far_end) == self._modes
        return status


def running_job(client, script="sleep 300 & wait", **fields):
    job_id = client.submit(berth.JobSpec(["sh", "-c", f"trap exit TERM; {script}"], **fields))
    wait_until(lambda: client.get(job_id).state == "running")
    return job_id


def check_streams(mesh, client, job_id, env=None):
    data = bytes(range(256)) * 8192 + b"\xfe"
    with mesh.spawn(
        *("exec", job_id, "-i", "--", "sh", "-c", 'cat; echo "$0" >&2; exit 7', "a  $(b)"),
        env=env,
        stdin=subprocess.PIPE,
    ) as command:
        with ThreadPoolExecutor() as threads:
            threads.submit(lambda: (command.stdin.buffer.write(data), command.stdin.close()))
            assert command.stdout.buffer.read() == data
        ending = command.stderr.read(), command.wait(60)
    assert ending == ("a  $(b)\n", 7), ending
    missing = client.exec(job_id, ["no-such-program"])
    assert (missing.exit_code, missing.stdout) == (127, b"")
    assert re.search(rb"no-such-program.*not found", missing.stderr)


def check_terminal_and_hang_up(mesh, client, job_id, env=None):
    script = """trap 'echo interrupted' INT; trap 'stty size' WINCH; trap 'echo > /dev/shm/hung-$0; exit' HUP
    echo "$TERM $(stty size) ready"; while :; do sleep 0.1; done"""
    name = secrets.token_hex(8)
    with Terminal(mesh, "exec", job_id, "-it", "--", "sh", "-c", script, name, env=env) as terminal:
        assert terminal.expect(r"(.*) ready") == "vt220 30 100"
        widths = itertools.cycle((133, 134))

        def is_resized():  # Docker's command misses a change that comes as it starts.
            terminal.resize(41, next(widths))
            return terminal.shows("41 13[34]")

        wait_until(is_resized, interval=0.2)
        terminal.type("\x03")
        terminal.expect("interrupted")
        terminal.process.terminate()
        assert terminal.exit_status() == 143
    wait_until(lambda: client.exec(job_id, ["rm", f"/dev/shm/hung-{name}"]).exit_code == 0, interval=0.2)
    assert client.get(job_id).state == "running"


def check_interactive_job(mesh, client, *options, env=None):
    script = 'echo "job $BERTH_JOB_ID: $0|$1"; read line; echo "$line" > note; exit 9'
    arguments = ("run", "-it", "--name", name := secrets.token_hex(8), "--keep", "note", *options)
    with Terminal(mesh, *arguments, "--", "sh", "-c", script, "a $(HOME) $$'\"", "", env=env) as terminal:
        assert terminal.expect(r"job \d*: (.*\|)\r") == "a $(HOME) $$'\"|"
        terminal.type("typed\r")
        assert terminal.exit_status() == 9
    (job,) = [job for job in client.list() if job.name == name]
    assert (job.state, job.exit_code, len(job.runs)) == ("failed", 9, 1)
    client.download(job.id, to=mesh.folder / name)
    assert (mesh.folder / name / "note").read_text() == "typed\n"
