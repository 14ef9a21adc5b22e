"""Keeps a running service's credentials in step with its TLS files."""

import asyncio
import logging
import time
from pathlib import Path

from berth_core.errors import InputError
from berth_runtime.config.schema import Tls
from berth_runtime.rpc.tls import Credentials, HeldCredentials, describe_trust, expiries, load_credentials, write_trust
from berth_runtime.service import Service
from berth_runtime.state_dir import StateDir
from berth_runtime.tasks import keep_running
from berth_runtime.telemetry.metric_names import CERTIFICATE_EXPIRY
from berth_runtime.telemetry.metrics import Reading

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_RETRY_SECONDS = 60.0  # Files can become good by themselves, as when a slow clock reaches a certificate's start.


async def keep_current(service: Service) -> None:
    files, held = service.config.tls, service.tls
    assert files
    assert held

    def readings() -> list[Reading]:
        ends = expiries(held.current)
        return [Reading(CERTIFICATE_EXPIRY, (name, ""), end.timestamp()) for name, end in ends.items()]

    if service.name == "submit":
        _keep_trust(service.state, held)
    with service.metrics.reporting(readings):
        await keep_running("following the TLS files", lambda: follow_files(files, service.name, held))


async def follow_files(files: Tls, service: str, held: HeldCredentials) -> None:
    """It compares contents, so it does not matter how a file was replaced."""
    before = judged = None
    retry_at = float("inf")
    while True:
        contents = await asyncio.to_thread(_contents, files)
        # Files that are being copied are left until they have stood still for a round.
        if contents == before and (contents != judged or time.monotonic() > retry_at):
            judged, retry_at = contents, float("inf")
            try:
                new = await asyncio.to_thread(load_credentials, files, service)
            except InputError as error:
                log.error("keeping the certificates that are in use, since the new files will not do: %s", error)
                retry_at = time.monotonic() + _RETRY_SECONDS
            else:
                if new != held.current:
                    held.replace(new)
                    log.info("read new TLS files, and %s", describe_trust(new))
        before = contents
        await asyncio.sleep(_CHECK_SECONDS)


def _contents(files: Tls) -> list[bytes | None]:
    def read(file: Path | None) -> bytes | None:
        try:
            return file.read_bytes() if file else None
        except OSError:
            return None

    return [read(file) for file in (files.ca, files.cert, files.key, files.public_cert, files.public_key)]


def _keep_trust(state: StateDir, held: HeldCredentials) -> None:
    """Keep what `berth up` wrote up to date."""

    def update(credentials: Credentials) -> None:
        try:
            if state.trust.exists():
                write_trust(state, credentials)
        except OSError as error:
            log.error("cannot write %s: %s. Commands here may not trust Submit.", state.trust, error.strerror)

    update(held.current)
    held.on_change(update)
