"""Inviting clusters and hosts, and shutting them out."""

from collections.abc import Mapping
from typing import Any

from berth_api.v1 import admin_pb2, hosts_pb2
from berth_api.v1.audit_pb2 import ListAuditEntriesRequest
from berth_api.v1.fleet_pb2 import Cluster
from berth_api.v1.sharing_pb2 import ListPoolsRequest
from berth_console.api import RefusalError
from berth_console.pages.admin.forms import PAGE_SIZE, Field, Form, Outcome, Typed, change, query_of
from berth_console.routing import Done, page
from berth_console.visit import Visit
from berth_core.error_text import counted

_HOME = "/admin/invitations"
_LIFETIME = Field(
    "lifetime", "Lifetime", "How long the join token can be used, up to 365d.", value="1d", cue="^a join token"
)
_ONCE = "Its join token is shown once, and replaces an unused one."


@page(_HOME, "admin/invitations.html")
async def invitations(visit: Visit) -> Mapping[str, Any]:
    query = query_of(visit)
    request = hosts_pb2.ListHostsRequest(host=query["host"], page_size=PAGE_SIZE, page_token=query["page"])
    found, clusters = await visit.api.call(request), await visit.api.clusters()
    return {
        "clusters": [each for each in clusters if each.invitation],
        "takes_hosts": bool(_of_hosts(clusters)),
        "hosts": [(each, _state(each)) for each in found.hosts],
        "following": found.next_page_token,
    }


@change(f"{_HOME}/cluster")
async def invite_cluster(visit: Visit, query: Typed) -> Form:
    async def run(typed: Typed) -> Outcome:
        request = admin_pb2.InviteClusterRequest(
            cluster=(name := typed["cluster"]),
            labels=typed.pairs("labels"),
            pool=typed["pool"],
            lifetime_seconds=typed.seconds("lifetime"),
            reason=typed["reason"],
        )
        made = await visit.api.call(request)
        advice = (
            f"{_until(made)} Save it as {name}.token on the cluster's machine, describe the cluster in {name}.yaml, "
            "and run this there, with Submit's address as that machine reaches it:"
        )
        command = (
            f"berth serve agent --cluster {name} --config {name}.yaml --state-dir {name}-state "
            f"--join HOST:PORT --join-token-file {name}.token"
        )
        return Outcome(f'The join token of the cluster "{name}"', made.join_token, advice, command=command)

    pools = [each.name for each in (await visit.api.call(ListPoolsRequest())).pools]
    pool = await _last_pool(visit, query["cluster"]) if query["cluster"] else ""
    fields = [
        Field("cluster", "Name", value=query["cluster"], required=True, cue="cluster's name|^cluster "),
        Field("pool", "Pool", "Without one, its agent says.", value=pool, choices=["", *pools]),
        Field("labels", "Labels", "Such as region=east, tier=spot.", value=query["labels"], cue="not a valid|labels"),
        _LIFETIME,
    ]
    return Form("Invite a cluster", f"Its agent will dial out. {_ONCE}", "Invite the cluster", _HOME, run, fields)


@change(f"{_HOME}/host")
async def invite_host(visit: Visit, query: Typed) -> Form:
    async def run(typed: Typed) -> Outcome:
        request = hosts_pb2.InviteHostRequest(
            cluster=typed["cluster"],
            host=typed["host"],
            lifetime_seconds=typed.seconds("lifetime"),
            reason=typed["reason"],
        )
        made = await visit.api.call(request)
        advice = f'{_until(made)} Save it in a file on that host, and give that to "berth worker" as --join-token-file.'
        return Outcome(f'The join token of the host "{request.cluster}/{request.host}"', made.join_token, advice)

    if not (names := _of_hosts(await visit.api.clusters())):
        raise RefusalError(409, "there is no cluster of hosts. Add one with the hosts connector.")
    fields = [
        Field("cluster", "Cluster", value=query["cluster"], choices=names),
        Field("host", "Name", "What it is, or will be, called.", value=query["host"], required=True, cue="valid name"),
        _LIFETIME,
    ]
    explanation = f"Its worker will get a credential of its own. {_ONCE}"
    return Form("Invite a host", explanation, "Invite the host", _HOME, run, fields)


@change(f"{_HOME}/revoke")
async def revoke(visit: Visit, query: Typed) -> Form:
    cluster, host = query["cluster"], query["host"]
    noun, name = ("host", f"{cluster}/{host}") if host else ("cluster", cluster)
    if host:
        found = (await visit.api.call(hosts_pb2.ListHostsRequest(cluster=cluster, host=host))).hosts
    else:
        found = [each for each in await visit.api.clusters() if each.name == cluster]
    if not found:
        raise RefusalError(404, f"there is no such {noun}, or its agent is out of contact")

    async def run(typed: Typed) -> Done:
        if host:
            await visit.api.call(hosts_pb2.RevokeHostRequest(cluster=cluster, host=host, reason=typed["reason"]))
        else:
            await visit.api.call(admin_pb2.RevokeClusterRequest(cluster=cluster, reason=typed["reason"]))
        return Done(_HOME, f'Revoked the {noun} "{name}".')

    explanation = f"It is shut out until it is invited again. It has {counted(found[0].run_count, 'open run')}."
    if found[0].run_count:
        give_up = f"berth {'nodes' if host else 'clusters'} give-up {name}"
        explanation += f' Berth can then no longer stop those. Once you know that nothing runs there, run "{give_up}".'
    return Form(f'Revoke the {noun} "{name}"', explanation, f"Revoke the {noun}", _HOME, run, danger=True)


async def _last_pool(visit: Visit, cluster: str) -> str:
    """A new invitation replaces the old one's pool, which only the audit trail reports."""
    request = ListAuditEntriesRequest(action="cluster.invite", target=cluster, page_size=1, newest_first=True)
    return next((each.after.get("pool", "") for each in (await visit.api.call(request)).entries), "")


def _of_hosts(clusters: list[Cluster]) -> list[str]:
    return [each.name for each in clusters if each.connector == "hosts"]


def _state(host: hosts_pb2.Host) -> str:
    if host.invited_until.seconds:
        return "invited"
    names = {hosts_pb2.HOST_CREDENTIAL_OWN: "joined", hosts_pb2.HOST_CREDENTIAL_REVOKED: "revoked"}
    return names.get(host.credential, "shared token")


def _until(invitation: admin_pb2.InviteClusterResponse | hosts_pb2.InviteHostResponse) -> str:
    return f"It can be used once, until {invitation.expire_time.ToDatetime():%Y-%m-%d %H:%M} UTC."
