"""Calls the services at the addresses that a configuration gives, for when no Submit can do so."""

from berth._endpoint import Endpoint, Trust, trusted_roots
from berth.doctor.submits import check_submit, copies_of
from berth_api.v1.status_pb2 import VERDICT_OK
from berth_core.errors import InputError
from berth_runtime.config.schema import Config
from berth_runtime.doctor.peers import check_peer, expected_peers
from berth_runtime.doctor.report import Check, together, warning
from berth_runtime.rpc.addresses import dialable
from berth_runtime.rpc.channels import Channels
from berth_runtime.rpc.discovery import Discovery
from berth_runtime.rpc.service_auth import BY_CERTIFICATE, service_token
from berth_runtime.rpc.tls import load_credentials, public_identity
from berth_runtime.state_dir import StateDir


async def listed_submits(config: Config) -> list[Endpoint]:
    if "submit" not in config.services.model_fields_set:
        return []
    trust = None
    if config.tls:
        name, authority = public_identity(load_credentials(config.tls, "submit"))
        trust = Trust(authority.encode() or trusted_roots(), name)
    return [copy for each in config.services.submit for copy in await copies_of(Endpoint(dialable(each), "", trust))]


async def check_addressed(config: Config, *, should_run: bool) -> list[Check]:
    """Unless it `should_run`, a scheduler of which nothing answers is taken to be not started yet."""
    discovery = Discovery(config, None)
    await discovery.resolve()
    # Default addresses are left alone: `berth up` picks its own, so anything may be listening there.
    named = config.services.agents.keys() | config.remote_clusters.keys()
    peers = [
        each
        for each in expected_peers(discovery)
        if each.cluster in named or each.service in config.services.model_fields_set
    ]
    calls = [] if should_run else [check_submit(each) for each in await listed_submits(config)]
    try:
        channels = _channels(config) if peers else Channels("")
    except InputError as error:
        remedy = "Set BERTH_SERVICE_TOKEN, or run this where the services run."
        return [*await together(calls), warning("contact", f"the services were not called: {error}. {remedy}")]
    try:
        checks = await together([*calls, *(check_peer(channels.to(each.address), each) for each in peers)])
    finally:
        await channels.close()
    remote = {f"agent {name} {each.address}" for name, each in config.remote_clusters.items()}
    scheduler = [check for check in checks if not check.subject.startswith("agent ")]
    if should_run or any(check.verdict == VERDICT_OK or not _is_silence(check) for check in scheduler):
        return checks
    # No agent can be accepted yet, and only those that are started elsewhere should be there.
    kept = [each for each in checks if each.topic != "acceptance" and (each.subject in remote or not _is_silence(each))]
    return [*kept, warning("contact", 'no scheduler is running. Start it with "berth up" or "berth serve".')]


def _is_silence(check: Check) -> bool:
    return check.topic == "contact" and check.message.startswith("no connection")


def _channels(config: Config) -> Channels:
    if config.tls:
        return Channels(BY_CERTIFICATE, load_credentials(config.tls, "commit").for_channel())
    return Channels(service_token(StateDir(config.state_dir)), loopback_only=config.loopback_only)
