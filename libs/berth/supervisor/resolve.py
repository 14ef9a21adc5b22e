"""Turns a user's configuration into the one that a mesh's services read."""

import json
from pathlib import Path
from typing import Any

from berth.supervisor.ports import DEFAULT_PORT, Ports
from berth.supervisor.services import SCHEDULER_SERVICES
from berth_core.errors import InputError
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config, LocalCluster
from berth_runtime.plugin_loader import check_plugins
from berth_runtime.rpc.addresses import require_loopback
from berth_runtime.rpc.console_address import check_console_address
from berth_runtime.rpc.service_auth import check_peer_addresses

_PREFERRED_PORTS = {"submit": DEFAULT_PORT, "console": 7480}


def read_config(file: Path | None) -> Config:
    config = load_config(file) if file else Config()
    if config.default_cluster and not (config.clusters or config.remote_clusters):
        config = config.model_copy(update={"clusters": [LocalCluster(name="local", connector="local")]})
    try:
        check_plugins(config)
        check_addresses(config)
    except InputError as error:
        raise InputError(f"{file}: {error}" if file else str(error)) from None
    return config


def check_addresses(config: Config) -> None:
    check_peer_addresses(config)
    if strangers := config.services.agents.keys() - {cluster.name for cluster in config.clusters}:
        raise InputError(f"services.agents.{min(strangers)}: no entry of clusters has this name")
    for address in config.services.console:
        check_console_address(config, address, "services.console")
    if config.loopback_only:
        for name in SCHEDULER_SERVICES:
            for address in getattr(config.services, name) if name != "console" else ():
                require_loopback(address, f"services.{name}")
        for name, address in config.services.agents.items():
            require_loopback(address, f"services.agents.{name}")


def as_document(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", by_alias=True, exclude_unset=True)


def as_text(document: dict[str, Any]) -> str:
    # JSON is YAML too, and the supervisor can read it with no further library.
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def fixed_addresses(config: Config) -> dict[str, list[str]]:
    return {name: getattr(config.services, name) for name in SCHEDULER_SERVICES}


def choose_addresses(config: Config, listen: str | None, ports: Ports) -> dict[str, Any]:
    """Keep the addresses that the user has fixed, and pick the others."""
    services = config.services
    fixed: dict[str, str | list[str]] = {"submit": ports.exactly(listen, "--listen")} if listen else {}
    fixed |= {name: [] for name in ("rebalancer", "console") if not getattr(services, name)}
    for name in SCHEDULER_SERVICES:
        if name in services.model_fields_set and name not in fixed:
            addresses = getattr(services, name)
            if len(addresses) != 1:
                raise InputError(f'services.{name}: "berth up" runs one copy, so give one address or leave it out')
            fixed[name] = ports.exactly(addresses[0], f"services.{name}")
    agents = choose_agent_addresses(config, {}, ports)
    return {
        name: fixed[name] if name in fixed else ports.any(prefer=_PREFERRED_PORTS.get(name))
        for name in SCHEDULER_SERVICES
    } | {"agents": agents, **({"gatewayListen": services.gateway_listen} if services.gateway_listen else {})}


def choose_agent_addresses(config: Config, running: dict[str, str], ports: Ports) -> dict[str, str]:
    """An agent that is running stays where it is, unless the user moves it."""
    chosen = running | {
        name: ports.exactly(address, f"services.agents.{name}")
        for name, address in config.services.agents.items()
        if address != running.get(name)
    }
    return {cluster.name: chosen.get(cluster.name) or ports.any() for cluster in config.clusters}
