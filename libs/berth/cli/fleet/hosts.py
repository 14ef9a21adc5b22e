"""`berth hosts` and `berth offers`."""

from datetime import UTC
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berth._errors import InvalidRequestError, NotFoundError
from berth.cli.fleet.listing import hands_over, part_of_whole, rounded
from berth.cli.options import JoinLifetime, Output, Reason, StateDir, call, connect, parse_duration
from berth.cli.output import harmless, print_json, print_json_array, print_table, tell
from berth_core.error_text import counted

if TYPE_CHECKING:
    from berth_api.v1.hosts_pb2 import HeldOffer, Host

HostName = Annotated[str, typer.Argument(metavar="HOST", help="A host's name or VM id.")]
InCluster = Annotated[str, typer.Option(metavar="NAME", help="Only in this cluster.")]
_COLUMNS = {"cpu": "CPU", "memory": "MEMORY", "ephemeral-storage": "DISK"}

hosts = typer.Typer()
offers = typer.Typer()


def register(app: typer.Typer) -> None:
    app.add_typer(hosts, name="hosts")
    app.add_typer(offers, name="offers")


@hosts.callback(invoke_without_command=True)
def list_hosts(
    context: typer.Context, cluster: InCluster = "", output: Output = "table", state_dir: StateDir = None
) -> None:
    """List the workers' hosts, with what they offer and have."""
    if hands_over(context):
        return
    found = [_host_view(host) for host in _hosts(cluster, state_dir)]
    if output == "json":
        print_json_array(found)
        return
    columns = _COLUMNS | {"nvidia.com/gpu": "GPU", "berth/ports": "PORTS"}
    print_table(
        ("CLUSTER", "NAME", "ADDRESS", "RUNS", *columns.values(), "CREDENTIAL", "STATUS"),
        (
            (
                *(host[key] for key in ("cluster", "name", "address", "run_count")),
                *(part_of_whole(name, host["offered"], host["total"]) for name in columns),
                _credential(host),
                _status(host),
            )
            for host in found
        ),
    )


@hosts.command()
def disable(
    host: HostName,
    duration: Annotated[float, typer.Option("--for", parser=parse_duration, metavar="DURATION", help="How long.")],
    cluster: InCluster = "",
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Reject a host's offers for a time. Its runs go on."""
    _disable(host, duration, cluster, reason, output, state_dir)


@hosts.command()
def enable(
    host: HostName, cluster: InCluster = "", reason: Reason = "", output: Output = "table", state_dir: StateDir = None
) -> None:
    """Take a disabled host's offers again."""
    _disable(host, 0, cluster, reason, output, state_dir)


@hosts.command()
def invite(
    host: Annotated[str, typer.Argument(metavar="HOST", help="The name that the host is to have, or has.")],
    expires: JoinLifetime = None,
    cluster: Annotated[str, typer.Option(metavar="NAME", help="Its cluster, if there are several of hosts.")] = "",
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Print a join token, with which one worker gets a credential of its own."""
    from berth._messages import build
    from berth_api.v1.hosts_pb2 import InviteHostRequest

    with connect(state_dir) as client:
        # The connector of a cluster that is out of contact is unknown.
        names = [cluster] if cluster else [each.name for each in client.clusters() if each.connector in ("hosts", None)]
        if len(names) != 1:
            remedy = f"Give --cluster and one of: {', '.join(names)}." if names else "Add one with the hosts connector."
            raise InvalidRequestError(f"there is no single cluster of hosts. {remedy}", "AMBIGUOUS_CLUSTER")
        request = build(InviteHostRequest, cluster=names[0], host=host, lifetime_seconds=expires, reason=reason)
        answer = client._transport.call("InviteHost", request)
    if output == "json":
        until = answer.expire_time.ToDatetime(UTC)
        print_json({"cluster": names[0], "name": host, "join_token": answer.join_token, "expire_time": until})
    else:
        print(harmless(answer.join_token))


@hosts.command()
def revoke(
    host: HostName, cluster: InCluster = "", reason: Reason = "", output: Output = "table", state_dir: StateDir = None
) -> None:
    """Shut a host out until it is invited again. Its runs stay, as a silent host's do."""
    cluster = cluster or _cluster_of(host, state_dir)
    view = _host_view(call("hosts", "RevokeHost", state_dir, cluster=cluster, host=host, reason=reason).host)
    if output == "json":
        print_json(view)
        return
    where = f"{view['cluster']}/{view['name']}"
    print(harmless(f"{where} is revoked"))
    if view["run_count"]:
        tell(f'Its runs stay open. To place their jobs again, run "berth nodes give-up {where}".')


@offers.callback(invoke_without_command=True)
def list_offers(
    context: typer.Context,
    cluster: InCluster = "",
    host: Annotated[str, typer.Option(metavar="NAME", help="Only this host's.")] = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """List the offers that the agents hold."""
    if hands_over(context):
        return
    found = [_offer_view(each, offer) for each in _hosts(cluster, state_dir, host, True) for offer in each.offers]
    if output == "json":
        print_json_array(found)
        return
    print_table(
        ("ID", "CLUSTER", "HOST", "OFFERED", *_COLUMNS.values(), "GPUS", "PORTS"),
        (
            (
                *(offer[key] for key in ("id", "cluster", "host", "offer_time")),
                *(rounded(name, offer["amounts"].get(name, 0)) for name in _COLUMNS),
                ",".join(offer["gpu_ids"]),
                ",".join(str(first) if first == last else f"{first}-{last}" for first, last in offer["ports"]),
            )
            for offer in found
        ),
    )


@offers.command()
def expire(
    offer_id: Annotated[str, typer.Argument(metavar="[ID]", help="One offer.", show_default=False)] = "",
    host: Annotated[str, typer.Option(metavar="NAME", help="The offers of the host with this name or VM id.")] = "",
    every: Annotated[bool, typer.Option("--all", help="All offers.")] = False,
    cluster: InCluster = "",
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Give offers back to their hosts, which then offer the room anew."""
    from berth._messages import build
    from berth_api.v1.hosts_pb2 import ExpireOffersRequest

    if sum(map(bool, (offer_id, host, every))) != 1:
        raise typer.BadParameter("give exactly one of an offer's id, --host and --all")
    if host:
        requests = [
            build(ExpireOffersRequest, cluster=cluster or _cluster_of(host, state_dir), host=host, reason=reason)
        ]
    elif every:
        names = {cluster} if cluster else {each.cluster for each in _hosts("", state_dir)}
        requests = [build(ExpireOffersRequest, cluster=name, all=True, reason=reason) for name in sorted(names)]
    else:
        holders = (
            each.cluster for each in _hosts(cluster, state_dir, "", True) if any(o.id == offer_id for o in each.offers)
        )
        if not (home := cluster or next(holders, "")):
            message = f'there is no offer "{offer_id}". It may be used up; "berth offers" shows the ids.'
            raise NotFoundError(message, "NO_SUCH_OFFER")
        requests = [build(ExpireOffersRequest, cluster=home, offer_id=offer_id, reason=reason)]
    with connect(state_dir) as client:
        answers = [client._transport.call("ExpireOffers", request) for request in requests]
    count = sum(answer.count or len(answer.offer_ids) for answer in answers)
    if output == "json":
        print_json({"offer_ids": [each for answer in answers for each in answer.offer_ids], "count": count})
    else:
        print(f"expired {counted(count, 'offer')}")


def _hosts(cluster: str, state_dir: Path | None, host: str = "", with_offers: bool = False) -> list["Host"]:
    from berth_api.v1.hosts_pb2 import ListHostsRequest

    request = ListHostsRequest(cluster=cluster, host=host, with_offers=with_offers)
    with connect(state_dir) as client:
        pages = list(client._transport.pages("ListHosts", request))
    for name in sorted({name for page in pages for name in page.unreachable_clusters}):
        tell(f'warning: cluster "{name}" is out of contact, so any hosts of it are missing')
    return [each for page in pages for each in page.hosts]


def _cluster_of(host: str, state_dir: Path | None) -> str:
    homes = sorted({each.cluster for each in _hosts("", state_dir) if host and host in (each.name, each.vm_id)})
    if len(homes) > 1:
        message = f'there is a host "{host}" in each of {", ".join(homes)}. Choose one with --cluster.'
        raise InvalidRequestError(message, "AMBIGUOUS_HOST")
    if not homes:
        raise NotFoundError(f'there is no host "{host}". "berth hosts" shows the names.', "NO_SUCH_HOST")
    return homes[0]


def _disable(host: str, seconds: float, cluster: str, reason: str, output: str, state_dir: Path | None) -> None:
    cluster = cluster or _cluster_of(host, state_dir)
    view = _host_view(
        call("hosts", "DisableHost", state_dir, cluster=cluster, host=host, seconds=seconds, reason=reason).host
    )
    if output == "json":
        print_json(view)
    else:
        print(harmless(f"{view['cluster']}/{view['name']} is {_status(view) if seconds else 'enabled'}"))


def _host_view(host: "Host") -> dict[str, Any]:
    from berth_api.v1.hosts_pb2 import HOST_CREDENTIAL_OWN, HOST_CREDENTIAL_REVOKED

    return {
        "cluster": host.cluster,
        "name": host.name,
        "pool": host.pool,
        "vm_id": host.vm_id or None,
        "address": host.address,
        "attributes": dict(sorted(host.attributes.items())),
        "abilities": list(host.abilities),
        "total": dict(sorted(host.total.items())),
        "offered": dict(sorted(host.offered.items())),
        "connected": host.connected,
        "run_count": host.run_count,
        "idle": host.idle,
        "disabled_until": host.disabled_until.ToDatetime(UTC) if host.HasField("disabled_until") else None,
        "credential": {HOST_CREDENTIAL_OWN: "own", HOST_CREDENTIAL_REVOKED: "revoked"}.get(host.credential, "shared"),
        "invited_until": host.invited_until.ToDatetime(UTC) if host.HasField("invited_until") else None,
    }


def _offer_view(host: "Host", offer: "HeldOffer") -> dict[str, Any]:
    return {
        "id": offer.id,
        "cluster": host.cluster,
        "host": host.name,
        "offer_time": offer.offer_time.ToDatetime(UTC),
        "amounts": dict(sorted(offer.resources.amounts.items())),
        "ports": [[span.first, span.last] for span in offer.resources.ports],
        "gpu_ids": list(offer.resources.gpu_ids),
    }


def _credential(host: dict[str, Any]) -> str:
    if not host["invited_until"]:
        return str(host["credential"])
    return "invited" if host["credential"] == "shared" and not host["address"] else f"{host['credential']}, invited"


def _status(host: dict[str, Any]) -> str:
    states = [] if host["connected"] else ["out of contact"]
    if until := host["disabled_until"]:
        states.append(f"disabled until {until.astimezone():%Y-%m-%d %H:%M:%S}")
    return ", ".join(states) or ("idle" if host["idle"] else "busy")
