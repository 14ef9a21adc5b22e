"""Checks and resolves a configuration, then hands over to the supervisor."""

import os
import subprocess
from pathlib import Path
from typing import NoReturn

from berth.supervisor import lock
from berth.supervisor.files import MeshDir, replace_text
from berth.supervisor.ports import Ports, split_address
from berth.supervisor.resolve import as_document, as_text, choose_addresses, fixed_addresses, read_config
from berth.supervisor.services import python_command
from berth.supervisor.stop import end_leftovers
from berth_core.errors import InputError
from berth_runtime.rpc.addresses import require_loopback


def start_mesh(
    config_file: Path | None, state_dir: Path | None, listen: str | None, *, detach: bool, metrics: bool = False
) -> int:
    """Return an exit status once a detached mesh is ready or has failed. Otherwise, become the supervisor."""
    config = read_config(config_file)
    if listen is not None:
        split_address(listen, "--listen")
        if config.loopback_only:
            require_loopback(listen, "--listen")
    if config.tls:
        from berth_runtime.rpc.tls import load_credentials, write_trust

        credentials = load_credentials(config.tls, "submit")

    folder = MeshDir(state_dir or config.state_dir)
    held_lock = _take_over(folder)
    ports = Ports()
    resolved = as_document(config) | {"stateDir": str(folder.path), "services": choose_addresses(config, listen, ports)}
    replace_text(folder.config, as_text(resolved))
    origin = {"file": config_file and str(config_file.absolute()), "services": fixed_addresses(config)}
    replace_text(folder.origin, as_text(origin | {"metrics": metrics}))
    folder.trust.unlink(missing_ok=True)
    if config.tls:
        write_trust(folder, credentials)

    command = python_command("berth.supervisor", str(folder.path), str(held_lock))
    descriptors = [held_lock, *(claim.fileno() for claim in ports.claims)]
    return _detach(command, descriptors) if detach else _become(command, descriptors)


def _become(command: list[str], descriptors: list[int]) -> NoReturn:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    # A new interpreter sheds the memory that checking the configuration took.
    os.execv(command[0], command)


def _take_over(folder: MeshDir) -> int:
    try:
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        held_lock = lock.acquire(folder.lock)
        if held_lock is None:
            raise InputError(
                f"Berth is already running in {folder.path} (process {lock.signer(folder.lock)}). "
                'Stop it with "berth down", or give this one another --state-dir.'
            )
        end_leftovers(folder)
        folder.prepare()
        folder.logs.mkdir(mode=0o700, exist_ok=True)
        for target in folder.metrics_targets.glob("*.json"):  # Those of services that were killed.
            target.unlink()
    except OSError as error:
        raise InputError(f"cannot use {folder.path} as the state folder: {error.strerror}") from None
    return held_lock


def _detach(command: list[str], descriptors: list[int]) -> int:
    ready_reader, ready_writer = os.pipe()
    supervisor = subprocess.Popen(
        [*command, str(ready_writer)],
        stdin=subprocess.DEVNULL,
        pass_fds=[*descriptors, ready_writer],
        start_new_session=True,
    )
    for descriptor in (ready_writer, descriptors[0]):
        os.close(descriptor)
    try:
        return 0 if os.read(ready_reader, 1) else (supervisor.wait() or 1)
    except KeyboardInterrupt:
        supervisor.terminate()
        supervisor.wait()
        raise
