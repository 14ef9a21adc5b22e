"""Decides what can be examined from here, and gathers the checks."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from berth._async_transport import AsyncTransport
from berth._endpoint import Endpoint, Locator
from berth._errors import BerthError, UnavailableError
from berth._retry import Contact
from berth.doctor.addressed import check_addressed, listed_submits
from berth.doctor.submits import check_submit, copies_of
from berth.supervisor.files import MeshDir
from berth_api.v1.sign_in_pb2 import WhoAmIRequest
from berth_api.v1.status_pb2 import VERDICT_FAULT, VERDICT_OK
from berth_core.errors import InputError
from berth_ledger.db.checks import check_ledger
from berth_runtime.blobs.checks import check_place
from berth_runtime.blobs.open import open_blobs
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config
from berth_runtime.doctor.files import READ_REMEDY, check_certificates_and_disk
from berth_runtime.doctor.report import Check, about, blocking, bounded, fault, fine, together
from berth_runtime.plugin_loader import check_plugins
from berth_runtime.rpc.service_auth import check_peer_addresses
from berth_runtime.state_dir import MEMBERSHIP_FILE, StateDir

_HERE = "here"
_REFRESH_SECONDS = 5


async def examine(file: Path | None, state_dir: Path | None, *, agent: bool = False) -> list[Check]:
    remote = state_dir is None and bool(Locator(None, None, None).fixed_address)
    checks: list[Check] = []
    config = None
    if chosen := file or (None if remote else _last_file(MeshDir(state_dir))):
        config, checks = await _read(chosen, agent, state_dir)
        if config is None and file:
            return about(_HERE, checks)
    if config and (state_dir or not file):
        config = config.model_copy(update={"state_dir": MeshDir(state_dir).path})
    if config:
        groups = [check_certificates_and_disk("agent" if agent else "submit", config)]
        checks += await together(groups if agent else [*groups, check_ledger(config)])
    if not agent:
        folder = MeshDir(config.state_dir if config else state_dir)
        try:
            checks += await _check_mesh(config, folder, remote=remote, should_run=remote or not file)
        except (BerthError, InputError) as error:
            if not any(check.message == str(error) for check in checks):
                checks.append(fault("contact", str(error)))
        if config and not any(check.subject.startswith("submit ") for check in checks):
            checks += await _check_store(config)
    # Several Submits report on the same peers.
    distinct = {(each.subject, each.topic, each.message): each for each in about(_HERE, checks)}
    return list(distinct.values())


async def _check_store(config: Config) -> list[Check]:
    """For when there is no Submit, which may have a key or a disk that this machine lacks, and so knows better."""
    blobs = open_blobs(config, StateDir(config.state_dir))
    return await bounded("store", check_place(blobs, config.store), "Check its server and the network.")


def _last_file(folder: MeshDir) -> Path | None:
    """Return the file that `berth up` was given, or else the one that it wrote."""
    try:
        return Path(json.loads(folder.origin.read_bytes())["file"] or folder.config)
    except (OSError, ValueError, KeyError, TypeError):
        return None


async def _read(file: Path, agent: bool, state_dir: Path | None) -> tuple[Config | None, list[Check]]:
    loaded: list[Config] = []

    def read() -> list[Check]:
        config = load_config(file, joined=agent)
        folder = StateDir(state_dir or config.state_dir)
        if agent and not any(os.path.exists(folder.cluster(each.name) / MEMBERSHIP_FILE) for each in config.clusters):
            config = load_config(file)
        loaded.append(config)
        problems = list(_missing_files(config, agent))
        if agent and not config.clusters:
            problems.append('an agent needs a cluster to serve. Add an entry to "clusters".')
        for check in (check_plugins,) if agent else (check_plugins, check_peer_addresses):
            try:
                check(config)
            except InputError as error:
                problems.append(str(error))
        faults = [fault("configuration", f"{file}: {problem}") for problem in problems]
        return faults or [fine("configuration", f"{file} is valid, and its plugins load")]

    checks = await blocking("configuration", read, READ_REMEDY)
    return next(iter(loaded), None), checks


def _missing_files(config: Config, agent: bool) -> list[str]:
    return [
        f'cluster "{cluster.name}" cannot read {path}. Put the file there, or mend the path.'
        for cluster in config.clusters
        if agent or cluster.name not in config.services.agents  # One with an address may be on another machine.
        for key in ("nodes", "kubeconfig", "worker_token_file")
        if (path := getattr(cluster, key, None)) and not os.access(path, os.R_OK)
    ]


async def _check_mesh(config: Config | None, folder: MeshDir, *, remote: bool, should_run: bool) -> list[Check]:
    locator = Locator(None, None, None if remote else folder.path)
    if locator.session:
        await _refresh_sign_in(locator)
    supervised = not remote and locator.is_supervised()
    if config and not (should_run or supervised):
        return await check_addressed(config, should_run=False)
    submits = [copy for each in _endpoints(locator) for copy in await copies_of(each)]
    if remote and config:
        asked = {each.address for each in submits}
        submits += [each for each in await listed_submits(config) if each.address not in asked]
    checks = await together(map(check_submit, submits))
    examined = any(check.verdict == VERDICT_OK and check.topic != "contact" for check in checks)
    if not examined and any(check.verdict == VERDICT_FAULT for check in checks):
        if supervised:
            config = load_config(folder.config).model_copy(update={"state_dir": folder.path})
        if config:
            checks += await check_addressed(config, should_run=True)
    return checks


async def _refresh_sign_in(locator: Locator) -> None:
    """Any ordinary call does so. A Submit that is silent is reported later."""
    transport = AsyncTransport(Contact(locator, 0))
    with suppress(UnavailableError):
        try:
            await transport.call("WhoAmI", WhoAmIRequest(), deadline=time.monotonic() + _REFRESH_SECONDS)
        finally:
            await transport.close()


def _endpoints(locator: Locator) -> list[Endpoint]:
    found: list[Endpoint] = []
    while (endpoint := locator.find()) not in found:
        found.append(endpoint)
        locator.pass_over(endpoint.address)
    return sorted(found, key=lambda each: each.address)
