"""How one service proves itself to another: by certificate with TLS, and otherwise by a shared token."""

import os
from pathlib import Path

from berth_core.errors import InputError
from berth_runtime.config.schema import Config
from berth_runtime.rpc.addresses import dialable, require_loopback
from berth_runtime.state_dir import StateDir

# Sent in place of a token under mutual TLS. It is no secret: the handshake has already admitted the caller.
BY_CERTIFICATE = "by-certificate"
_SHORTEST_TOKEN = 16


def service_token(state: StateDir) -> str:
    # Taken out of the environment, which an agent's jobs may inherit.
    source, token = "BERTH_SERVICE_TOKEN", os.environ.pop("BERTH_SERVICE_TOKEN", "")
    file = Path(os.environ.pop("BERTH_SERVICE_TOKEN_FILE", "") or state.service_token)
    if not token:
        try:
            source, token = str(file), file.read_text(errors="replace")
        except OSError as error:
            raise InputError(f"cannot read the service token in {file}: {error.strerror}") from None
    token = token.strip()
    if len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise InputError(
            f"{source}: a service token is one line of at least {_SHORTEST_TOKEN} ASCII characters. "
            'Make one with "openssl rand -hex 32".'
        )
    return token


def check_peer_addresses(config: Config) -> None:
    """Refuse a configuration that would have the scheduler send its token over a network unencrypted."""
    if not config.loopback_only:
        return
    for name in ("sampler", "decision", "commit", "rebalancer"):
        for address in getattr(config.services, name):
            require_loopback(dialable(address), f"services.{name}")
    if config.services.gateway_listen:
        require_loopback(config.services.gateway_listen, "services.gatewayListen")
    for name, address in config.agent_addresses.items():
        require_loopback(dialable(address), f'cluster "{name}"')
