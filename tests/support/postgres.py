"""A real PostgreSQL server on a loopback port."""

import atexit
import functools
import itertools
import os
import pwd
import secrets
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from berth_ledger.db.postgres import migrate
from tests.support.ports import free_port

_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}


def _programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = found[-1] if found else shutil.which("initdb")
    if not initdb:
        pytest.skip("PostgreSQL's server is not installed; on Debian, install the package postgresql")
    return Path(initdb).resolve().parent


class Postgres:
    """As a context manager it starts a new server, and at the end stops it and removes its data.

    Its log is in `folder`. Its data is in the system's temporary folder, where a user other than root can reach it.
    Given a `primary`, it starts as that server's standby.
    """

    def __init__(self, folder, primary=None):
        self._primary = primary
        self.folder = Path(folder)
        self.log = self.folder / "postgres.log"
        self.password = primary.password if primary else secrets.token_hex(12)
        self._programs = _programs()
        self._names = primary._names if primary else itertools.count()
        self._process = None
        self._as_user = {}
        if os.geteuid() == 0:  # The server refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.port = free_port()

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home = Path(tempfile.mkdtemp(prefix="berth-postgres-"))
        try:
            (self.home / "password").write_text(self.password)
            if self._as_user:
                for path in (self.home, self.home / "password"):
                    os.chown(path, self._as_user["user"], self._as_user["group"])
            options = ["--username=berth", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8"]
            if self._primary:
                source = ["--dbname", self._primary.url(), "--checkpoint=fast", "--write-recovery-conf"]
                made = self._spawn("pg_basebackup", "--pgdata=data", *source, "--no-sync").wait()
            else:
                made = self._spawn("initdb", "data", *options, "--locale=C", "--no-sync").wait()
            assert made == 0, self.log.read_text()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self.home)

    @property
    def pid(self):
        return self._process.pid

    def url(self, database="postgres"):
        return f"postgresql://berth:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, migrated=True):
        name = f"ledger_{next(self._names)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        if migrated:
            migrate(self.url(name))
        return self.url(name)

    def start(self):
        """Return once it takes connections."""
        from tests.support.mesh import wait_until

        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories="]
        settings += ["max_connections=200"]
        self._process = self._spawn("postgres", "-D", "data", *(f"--{setting}" for setting in settings))
        wait_until(self._answers)

    def stop(self, mode="fast"):
        """In the mode "immediate" it stops as in a crash, and recovers from its log at the next start."""
        if self._process and self._process.poll() is None:
            server = psutil.Process(self.pid)
            for process in (server, *server.children()):
                with suppress(psutil.NoSuchProcess):
                    process.resume()
            self._process.send_signal(_SIGNALS[mode])
            self._process.wait(60)

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    def value(self, sql):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchone()[0] if cursor.description else None

    def switch_over(self, standby):
        """Make `standby` the primary, and come back as its standby."""
        from tests.support.mesh import wait_until

        wait_until(lambda: self.value("SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'"))
        self.value(f"ALTER SYSTEM SET primary_conninfo = '{standby.url()}'")
        self.stop()  # It sends the rest of its log first.
        assert standby.value("SELECT pg_promote()")
        (self.home / "data/standby.signal").touch()
        self.start()

    def _answers(self):
        assert self._process.poll() is None, self.log.read_text()
        try:
            psycopg.connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True

    def _spawn(self, program, *arguments):
        with self.log.open("ab") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(command, cwd=self.home, stdout=log, stderr=log, **self._as_user)


class Address:
    """A port that leads to `server`. Like a name in DNS, it can change, and open connections stay where they are."""

    def __init__(self, server):
        self.server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._serve, daemon=True).start()

    def url(self, direct_url):
        return direct_url.replace(f":{self.server.port}/", f":{self._listener.getsockname()[1]}/")

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self.server.port)) as server:
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    (server if source is client else client).sendall(data)


@functools.cache
def shared_postgres():
    """Return this process's one server, for tests that never stop it."""
    folder = tempfile.mkdtemp(prefix="berth-postgres-log-")
    atexit.register(shutil.rmtree, folder)
    server = Postgres(folder).__enter__()
    atexit.register(server.__exit__)
    return server
