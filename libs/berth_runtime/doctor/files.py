"""Checks the files that a service starts from: its configuration, certificates and state folder."""

import os
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config, Tls
from berth_runtime.doctor.report import Check, blocking, fault, fine, together, warning
from berth_runtime.state_dir import StateDir

if TYPE_CHECKING:
    from berth_runtime.rpc.tls import Credentials

READ_REMEDY = "Check that its files can be read."
_FULL_BYTES = 64 * 2**20  # SQLite's log alone may grow to half of this.
_LOW_BYTES = 2**30
_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "fuse.sshfs"}


async def check_own_files(service: str, config: Config, path: Path | None, held: "Credentials | None") -> list[Check]:
    """For a running service: whether it would start again, and how long the certificates in its memory last."""

    def configuration() -> list[Check]:
        if path is None:
            return []
        now = load_config(path)
        if service in ("submit", "agent"):
            from berth_runtime.plugin_loader import check_plugins

            check_plugins(now)
        return [fine("configuration", f"{path} is valid")]

    return await together(
        [blocking("configuration", configuration, READ_REMEDY), check_certificates_and_disk(service, config, held)]
    )


async def check_certificates_and_disk(service: str, config: Config, held: "Credentials | None" = None) -> list[Check]:
    groups = [blocking("disk", lambda: _disk(StateDir(config.state_dir).path), "Check the state folder's disk.")]
    if files := config.tls:
        groups.append(blocking("certificate", lambda: _certificates(files, service, held), READ_REMEDY))
    return await together(groups)


def _certificates(files: Tls, service: str, held: "Credentials | None") -> list[Check]:
    from cryptography import x509

    from berth_runtime.rpc.tls import WARN_BEFORE, hosts_of, load_credentials

    stored = load_credentials(files, service)
    used = held or stored
    renew = 'Run "berth certs" on its folder again, and restart the services.'
    if used != stored:
        renew = "The files have changed since the service read them: restart it."
    # A file may hold an old authority beside the new one. A chain lasts only as long as its weakest link.
    parts = [("tls.ca", used.authority, max), ("tls.cert", used.own.chain, min)]
    if used.public and used.public != used.own:
        parts.append(("tls.publicCert", used.public.chain, min))
    checks, now = [], datetime.now(UTC)
    for setting, content, choose in parts:
        chain = x509.load_pem_x509_certificates(content)
        end = choose(each.not_valid_after_utc for each in chain)
        if end < now:
            checks.append(fault("certificate", f"{setting} expired on {end:%Y-%m-%d}. {renew}"))
        elif end < now + WARN_BEFORE:
            checks.append(warning("certificate", f"{setting} expires on {end:%Y-%m-%d}. {renew}"))
        else:
            names = f", for {', '.join(hosts)}" if (hosts := hosts_of(chain[0])) else ""
            checks.append(fine("certificate", f"{setting} is valid until {end:%Y-%m-%d}{names}"))
    return checks


def _disk(folder: Path) -> list[Check]:
    import psutil

    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each)).resolve()
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return [fault("disk", f"{nearest} is not a folder that this user can write to. Mend that, or set stateDir.")]
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[each] for each in (nearest, *nearest.parents) if each in kinds), "")
    if kind in _NETWORK_FILE_SYSTEMS:
        return [fault("disk", f"{folder} is on {kind}, where locks are unsafe. Set stateDir to a local disk.")]
    free = shutil.disk_usage(nearest).free
    if free < _LOW_BYTES:
        judge = fault if free < _FULL_BYTES else warning
        return [judge("disk", f"{folder} has only {free // 2**20} MiB free. Free some space, or enlarge the disk.")]
    return [fine("disk", f"{folder} has {free // 2**30:,} GiB free")]
