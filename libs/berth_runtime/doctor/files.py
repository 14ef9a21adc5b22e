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


async def check_own_files(
    service: str, config: Config, path: Path | None, held: "Credentials | None", *, joined: bool = False
) -> list[Check]:
    """For a running service: whether it would start again, and how long the certificates in its memory last."""

    def configuration() -> list[Check]:
        if path is None:
            return []
        now = load_config(path, joined=joined)
        if service in ("submit", "agent"):
            from berth_runtime.plugin_loader import check_plugins

            check_plugins(now)
        return [fine("configuration", f"{path} is valid")]

    checks = await together(
        [blocking("configuration", configuration, READ_REMEDY), check_certificates_and_disk(service, config, held)]
    )
    if held:
        from berth_runtime.rpc.tls import describe_trust

        checks.append(fine("certificate", f"it {describe_trust(held)}"))
    return checks


async def check_certificates_and_disk(service: str, config: Config, held: "Credentials | None" = None) -> list[Check]:
    groups = [blocking("disk", lambda: _disk(StateDir(config.state_dir).path), "Check the state folder's disk.")]
    if files := config.tls:
        groups.append(blocking("certificate", lambda: _certificates(files, service, held), READ_REMEDY))
    return await together(groups)


def _certificates(files: Tls, service: str, held: "Credentials | None") -> list[Check]:
    from cryptography import x509

    from berth_runtime.rpc.tls import WARN_BEFORE, expiries, hosts_of, load_credentials

    stored = load_credentials(files, service)
    used = held or stored
    renew = 'Run "berth certs" on its folder again, and copy the files out.'
    if used != stored:
        renew = "The files have changed, and the service takes them up within seconds."
    parts = {
        "authority": ("tls.ca", used.authority),
        "service": ("tls.cert", used.own.chain),
        "public": ("tls.publicCert", (used.public or used.own).chain),
    }
    checks, now = [], datetime.now(UTC)
    for name, end in expiries(used).items():
        setting, content = parts[name]
        if end < now:
            checks.append(fault("certificate", f"{setting} expired on {end:%Y-%m-%d}. {renew}"))
        elif end < now + WARN_BEFORE:
            checks.append(warning("certificate", f"{setting} expires on {end:%Y-%m-%d}. {renew}"))
        else:
            names = f", for {', '.join(hosts)}" if (hosts := hosts_of(x509.load_pem_x509_certificate(content))) else ""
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
