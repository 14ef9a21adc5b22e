"""Runs one service as this process."""

import asyncio
import contextlib
import functools
import gc
import importlib
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from berth_core.errors import InputError
from berth_runtime.config.schema import Config
from berth_runtime.rpc.addresses import require_loopback
from berth_runtime.rpc.console_address import check_console_address
from berth_runtime.rpc.service_auth import BY_CERTIFICATE, check_peer_addresses, service_token
from berth_runtime.state_dir import StateDir
from berth_runtime.telemetry.logs import start_logging

if TYPE_CHECKING:
    from berth_runtime.service import Join

_FLUSH_SECONDS = 3


def run_service(
    service: str,
    config: Config,
    *,
    listen: str | None = None,
    cluster: str | None = None,
    config_path: Path | None = None,
    health_listen: str | None = None,
    metrics_listen: str | None = None,
    join: "Join | None" = None,
) -> None:
    """Serve until SIGTERM or SIGINT. Raises InputError for what keeps it from starting."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if service == "agent":
        cluster = _choose_cluster(config, cluster)
        listen = listen or config.agent_addresses[cluster]
    elif cluster:
        raise InputError(f'--cluster is for an agent. Leave it out for "{service}".')
    start_logging(service, cluster or "")
    listen = listen or next(iter(getattr(config.services, service)), None)
    if listen is None:
        raise InputError(f"services.{service} lists no address to serve on. Add one, or use --listen.")
    if join and config.tls:
        raise InputError('an agent with --join gets its certificate from the mesh. Remove the "tls" section.')
    is_client = service == "console"  # It acts as whoever has signed in, and so is given no credential.
    if is_client:
        check_console_address(config, listen, "cannot serve console")
    elif config.loopback_only and not join:
        require_loopback(listen, f"cannot serve {service}")
    has_peers = service not in ("agent", "console")
    if has_peers:
        check_peer_addresses(config)
    tls = None
    if config.tls and not is_client:
        from berth_runtime.rpc.tls import HeldCredentials, load_credentials

        tls = HeldCredentials(load_credentials(config.tls, service))
    state = StateDir(config.state_dir)
    try:
        if is_client:
            state.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        else:
            state.prepare()
    except OSError as error:
        raise InputError(f"cannot use the state folder {state.path}: {error.strerror}. Choose another.") from None
    # A joined agent never has the token.
    token = "" if join or is_client else BY_CERTIFICATE if tls else service_token(state)

    from berth_runtime.doctor.files import check_own_files
    from berth_runtime.rpc.agents import AgentChannels
    from berth_runtime.rpc.channels import Channels
    from berth_runtime.rpc.discovery import Discovery
    from berth_runtime.rpc.identity import Caller, one_token
    from berth_runtime.rpc.tunnels import Tunnels
    from berth_runtime.service import Service
    from berth_runtime.telemetry.metrics import Metrics
    from berth_runtime.telemetry.tracing import Tracer

    serve: Callable[[Service], Coroutine[Any, Any, None]]
    if join:
        serve = functools.partial(importlib.import_module("berth_agent.joining.main").serve, join=join)
    else:
        serve = importlib.import_module(f"berth_{service}.main").serve
    tracer = Tracer(service)
    channels = Channels(token, tls.current.for_channel() if tls else None, loopback_only=config.loopback_only)
    if tls:
        tls.on_change(lambda new: channels.use(new.for_channel()))
    discovery = Discovery(config, config_path)
    # Submit asks for no certificate, so with TLS it takes nobody for a service.
    peers = one_token("" if tls and tls.current.public else token, Caller("service"))
    handed = Service(
        service,
        config,
        state,
        listen,
        cluster or "",
        channels,
        peers,
        tracer,
        discovery,
        AgentChannels(channels, discovery, Tunnels(channels, token, tls, loopback_only=config.loopback_only)),
        tls=tls,
        health_listen=health_listen,
        metrics=Metrics(enabled=metrics_listen is not None),
    )

    async def serve_with_metrics(address: str) -> None:
        from berth_runtime.server.metrics_server import serving_metrics

        with serving_metrics(handed, address):
            await serve(handed)

    handed.examiners.append(
        lambda: check_own_files(service, config, config_path, tls.current if tls else None, joined=join is not None)
    )

    async def main() -> None:
        following = []
        if has_peers:
            await discovery.resolve()
            following.append(asyncio.create_task(discovery.run()))
        if tls:
            from berth_runtime.server.tls_files import keep_current

            following.append(asyncio.create_task(keep_current(handed)))
        task = asyncio.create_task(serve_with_metrics(metrics_listen) if metrics_listen else serve(handed))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        finally:
            for each in following:
                each.cancel()
            await channels.close()

    # Batches make many short-lived containers and few cycles, so collecting by default is mostly wasted work.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    uvloop.run(main())
    flush = threading.Thread(target=tracer.close, daemon=True)
    flush.start()
    flush.join(_FLUSH_SECONDS)


def _choose_cluster(config: Config, name: str | None) -> str:
    names = [cluster.name for cluster in config.clusters]
    if not names:
        raise InputError('an agent needs a cluster to serve. Add an entry to "clusters" in the configuration.')
    if name is None and len(names) == 1:
        return names[0]
    if name not in names:
        raise InputError(f"say which cluster this agent serves, with --cluster and one of: {', '.join(names)}.")
    assert name is not None
    return name
