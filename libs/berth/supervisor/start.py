"""Checks and resolves a configuration, then hands over to the supervisor."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, NoReturn

from berth.supervisor import lock
from berth.supervisor.files import MeshDir, replace_text
from berth.supervisor.plan import SCHEDULER_SERVICES, python_command
from berth.supervisor.ports import DEFAULT_PORT, Ports, split_loopback
from berth.supervisor.stop import end_leftovers
from berth_core.errors import InputError
from berth_runtime.config import Config, LocalCluster
from berth_runtime.config_file import load_config
from berth_runtime.plugin_loader import check_plugins


def start_mesh(config_file: Path | None, state_dir: Path | None, listen: str | None, *, detach: bool) -> int:
    """Return an exit status once a detached mesh is ready or has failed. Otherwise, become the supervisor."""
    if listen is not None:
        split_loopback(listen, "--listen")
    config = load_config(config_file) if config_file else Config()
    if not config.clusters and not config.remote_clusters:
        config = config.model_copy(update={"clusters": [LocalCluster(name="local", connector="local")]})
    try:
        check_plugins(config)
    except InputError as error:
        raise InputError(f"{config_file}: {error}" if config_file else str(error)) from None

    folder = MeshDir(state_dir or config.state_dir)
    held_lock = _take_over(folder)
    ports = Ports()
    resolved = config.model_dump(mode="json", by_alias=True, exclude_unset=True) | {
        "stateDir": str(folder.path),
        "services": _choose_addresses(config, listen, ports),
    }
    # JSON is YAML too, and the supervisor can read it with no further library.
    replace_text(folder.config, json.dumps(resolved, indent=2, ensure_ascii=False) + "\n")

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
    except OSError as error:
        raise InputError(f"cannot use {folder.path} as the state folder: {error.strerror}") from None
    return held_lock


def _choose_addresses(config: Config, listen: str | None, ports: Ports) -> dict[str, Any]:
    """Keep the addresses that the user has fixed, and pick the others."""
    services = config.services
    fixed = {"submit": ports.exactly(listen, "--listen")} if listen else {}
    for name in SCHEDULER_SERVICES:
        if name in services.model_fields_set and name not in fixed:
            addresses = getattr(services, name)
            if len(addresses) != 1:
                raise InputError(f'services.{name}: "berth up" runs one copy, so give one address or leave it out')
            fixed[name] = ports.exactly(addresses[0], f"services.{name}")
    clusters = [cluster.name for cluster in config.clusters]
    if strangers := services.agents.keys() - clusters:
        raise InputError(f"services.agents.{min(strangers)}: no entry of clusters has this name")
    agents = {name: ports.exactly(address, f"services.agents.{name}") for name, address in services.agents.items()}
    return {
        name: fixed.get(name) or ports.any(prefer=DEFAULT_PORT if name == "submit" else None)
        for name in SCHEDULER_SERVICES
    } | {"agents": {name: agents.get(name) or ports.any() for name in clusters}}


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
