"""Changes the clusters and the teams of a running mesh."""

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from berth import Client
from berth.supervisor import lock
from berth.supervisor.files import MeshDir, replace_text
from berth.supervisor.ports import Ports
from berth.supervisor.readiness import wait_for_clusters, wait_until_serving
from berth.supervisor.resolve import (
    as_document,
    as_text,
    check_addresses,
    choose_agent_addresses,
    fixed_addresses,
    read_config,
)
from berth.supervisor.services import Service, read_services
from berth.supervisor.stop import lock_holder
from berth_core.errors import InputError
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config
from berth_runtime.telemetry.logs import readable

_CLUSTER_KEYS = ("clusters", "remoteClusters")
_PEOPLE_KEYS = ("teams", "administrators")
_APPLY_SECONDS = 60


class Changes(NamedTuple):
    added: list[str]
    changed: list[str]
    removed: list[str]
    need_restart: list[str]  # Keys of the configuration.
    people: list[str]  # Those of `_PEOPLE_KEYS` that have changed.


def reload_mesh(config_file: Path | None, state_dir: Path | None) -> Changes:
    """Return once the mesh has the file's clusters. If an agent does not start, go back to those that it had."""
    wanted = read_config(config_file) if config_file else None
    folder = MeshDir(state_dir or (wanted.state_dir if wanted else None))
    if not (lock.is_held(folder.lock) and folder.applied.exists()):
        raise InputError(f'Berth is not running in {folder.path}, or is still starting. Start it with "berth up".')
    held_lock = lock.acquire(folder.reload_lock)
    if held_lock is None:
        raise InputError('another "berth reload" is at work on this mesh. Try again when it has ended.')
    try:
        origin = json.loads(folder.origin.read_bytes())
        file = config_file or (Path(origin["file"]) if origin["file"] else None)
        if file is None:
            raise InputError("this mesh was started with no configuration file. Name one with --config.")
        changes = _change_to(folder, wanted or read_config(file), origin["services"])
        replace_text(folder.origin, as_text(origin | {"file": str(file.absolute())}))
        return changes
    finally:
        os.close(held_lock)


def _change_to(folder: MeshDir, wanted: Config, addresses_at_start: dict[str, list[str]]) -> Changes:
    running = load_config(folder.config)
    old: dict[str, Any] = json.loads(folder.config.read_bytes())
    live = _CLUSTER_KEYS + (_PEOPLE_KEYS if running.oidc and wanted.oidc else ())
    need_restart = _other_differences(running, wanted, live)
    need_restart += [
        f"services.{name}" for name, now in fixed_addresses(wanted).items() if now != addresses_at_start.get(name, now)
    ]
    if wanted.services.gateway_listen != running.services.gateway_listen:
        need_restart.append("services.gatewayListen")
    ports = Ports()
    # The other keys stay as they are, or a service that crashed would come back unlike the rest.
    new = {key: value for key, value in old.items() if key not in live}
    new |= {key: value for key, value in as_document(wanted).items() if key in live}
    new["services"] = old["services"] | {"agents": choose_agent_addresses(wanted, running.services.agents, ports)}
    try:
        check_addresses(Config.model_validate(new))
    except (ValidationError, InputError):
        raise InputError(
            f"these clusters depend on a change that needs a restart ({', '.join(need_restart)}), so nothing was "
            'changed. Run "berth down" and then "berth up"; jobs keep running.'
        ) from None

    before, after = _clusters(old), _clusters(new)
    changes = Changes(
        added=[name for name in after if name not in before],
        changed=[name for name in after if before.get(name, after[name]) != after[name]],
        removed=[name for name in before if name not in after],
        need_restart=need_restart,
        people=[key for key in _PEOPLE_KEYS if json.dumps(old.get(key)) != json.dumps(new.get(key))],  # Order counts.
    )
    try:
        _apply(folder, new)
    except InputError as error:
        with suppress(InputError):
            _apply(folder, old)
        raise InputError(f"{error}\nThe configuration is back as it was.") from None
    with Client(state_dir=folder.path) as client:
        wait_for_clusters(client, [*changes.added, *changes.changed], changes.removed)
    return changes


def _other_differences(running: Config, wanted: Config, live: tuple[str, ...]) -> list[str]:
    then, now = running.model_dump(by_alias=True), wanted.model_dump(by_alias=True)
    return [key for key in now if key not in (*live, "services", "stateDir") and now[key] != then[key]]


def _clusters(document: dict[str, Any]) -> dict[str, object]:
    agents = document["services"]["agents"]
    here: dict[str, object] = {each["name"]: (each, agents[each["name"]]) for each in document.get("clusters", [])}
    return {**here, **document.get("remoteClusters", {})}


def _apply(folder: MeshDir, document: dict[str, Any]) -> None:
    before = read_services(folder)
    replace_text(folder.config, as_text(document))
    folder.applied.write_text("")
    supervisor = lock_holder(folder)
    if supervisor is None:
        raise InputError(f"the mesh in {folder.path} has stopped, or belongs to another user or container")
    supervisor.send_signal(signal.SIGUSR1)
    deadline = time.monotonic() + _APPLY_SECONDS
    while not (applied := folder.applied.read_text()):
        if time.monotonic() > deadline or not lock.is_held(folder.lock):
            raise InputError(f"the supervisor did not take up the change. See {folder.log('supervisor')}")
        time.sleep(0.02)
    for service in read_services(folder):
        if service not in before:
            wait_until_serving(folder, service, _watch(folder, service, json.loads(applied).get(service.name)))


def _watch(folder: MeshDir, service: Service, pid: int | None) -> Callable[[], None]:
    def check() -> None:
        with suppress(FileNotFoundError):
            if pid and json.loads(folder.pids.read_bytes()).get(service.name) == pid:
                return
        log, cause = folder.log(service.name), "it ended"
        with suppress(OSError, IndexError):
            cause = readable(log.read_text(errors="replace").strip().splitlines()[-1]).removeprefix("error: ")
        raise InputError(f"{service.name} did not start: {cause}\nIts log is {log}")

    return check
