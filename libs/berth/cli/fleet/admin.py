"""What an operator does to clusters and nodes, and `berth services`."""

from datetime import UTC
from pathlib import Path
from typing import Annotated

import typer

from berth._errors import BerthError, InvalidRequestError, SubmitUnknownError
from berth.cli.fleet import listing
from berth.cli.options import JoinLifetime, Output, Reason, StateDir, call, connect, parse_label
from berth.cli.output import harmless, print_json, print_json_array, print_table, tell
from berth_core.error_text import counted

ClusterName = Annotated[str, typer.Argument(metavar="NAME")]
NodeName = Annotated[str, typer.Argument(metavar="NODE", help="A node's name, or CLUSTER/NODE.")]
InCluster = Annotated[str, typer.Option(metavar="NAME", help="The node's cluster. Default: the only one that has it.")]

DryRun = Annotated[bool, typer.Option("--dry-run", help="List the jobs, and change nothing.")]
Fail = Annotated[bool, typer.Option("--fail", help="End the jobs as failed, in place of queueing them again.")]

clusters = typer.Typer()
nodes = typer.Typer()


def register(app: typer.Typer) -> None:
    clusters.callback(invoke_without_command=True)(listing.clusters)
    nodes.callback(invoke_without_command=True)(listing.nodes)
    app.add_typer(clusters, name="clusters")
    app.add_typer(nodes, name="nodes")
    app.command()(services)


@clusters.command()
def invite(
    name: ClusterName,
    label: Annotated[
        list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE", help="A label of the cluster. Repeatable.")
    ] = None,
    pool: Annotated[str, typer.Option(metavar="NAME", help="Its pool. Default: what its agent says.")] = "",
    expires: JoinLifetime = None,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Add a cluster whose agent dials out, and print its join token."""
    labels = dict(map(parse_label, label or ()))
    fields = {"cluster": name, "labels": labels, "pool": pool, "lifetime_seconds": expires, "reason": reason}
    response = call("admin", "InviteCluster", state_dir, **fields)
    end = response.expire_time.ToDatetime(UTC)
    if output == "json":
        print_json({"cluster": name, "join_token": response.join_token, "expire_time": end})
        return
    print(response.join_token, flush=True)
    tell(f"This token lets one agent join as {name}, until {end:%Y-%m-%d %H:%M} UTC. Berth cannot show it again.")
    tell(f"Save it as {name}.token on the cluster's machine, describe the cluster in {name}.yaml, and run there:")
    tell(
        f"  berth serve agent --cluster {name} --config {name}.yaml --state-dir {name}-state "
        f"--join HOST:PORT --join-token-file {name}.token"
    )
    tell("HOST:PORT is Submit's address, as that machine reaches it.")


@clusters.command()
def revoke(name: ClusterName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Shut out a cluster that was invited. Its runs stay, as a silent cluster's do."""
    count = call("admin", "RevokeCluster", state_dir, cluster=name, reason=reason).run_count
    if output == "json":
        print_json({"cluster": name, "run_count": count})
        return
    print(f"revoked cluster {name}", flush=True)
    if count:
        tell(f"It has {counted(count, 'run')}, which Berth can no longer stop.")
        tell(f'Once you know that nothing runs there, run "berth clusters give-up {name}".')


@clusters.command("cordon")
def cordon_cluster(
    name: ClusterName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None
) -> None:
    """Close a cluster to new runs. Its runs go on."""
    _set_cordon(name, "", True, reason, output, state_dir)


@clusters.command("uncordon")
def uncordon_cluster(
    name: ClusterName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None
) -> None:
    """Open a cluster to new runs again."""
    _set_cordon(name, "", False, reason, output, state_dir)


@clusters.command("give-up")
def give_up_cluster(
    name: ClusterName,
    force: Annotated[bool, typer.Option("--force", help="Also if the cluster is in contact.")] = False,
    dry_run: DryRun = False,
    fail: Fail = False,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Place a silent cluster's jobs again. Each may run twice until the cluster's agent returns."""
    if dry_run:
        _list_open(name, "", output, state_dir)
    else:
        _give_up(name, "", force, fail, reason, output, state_dir)


@clusters.command()
def adopt(name: ClusterName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Take a cluster whose agent holds runs of another ledger. Those runs are stopped."""
    call("admin", "AdoptCluster", state_dir, cluster=name, reason=reason)
    if output == "json":
        print_json({"cluster": name, "adopted": True})
    else:
        print(harmless(f"adopted cluster {name}; any run of another ledger is being stopped"))


@nodes.command("cordon")
def cordon_node(
    node: NodeName, cluster: InCluster = "", reason: Reason = "", output: Output = "table", state_dir: StateDir = None
) -> None:
    """Close a node to new runs. Its runs go on."""
    _set_cordon(*_locate(node, cluster, state_dir), True, reason, output, state_dir)


@nodes.command("uncordon")
def uncordon_node(
    node: NodeName, cluster: InCluster = "", reason: Reason = "", output: Output = "table", state_dir: StateDir = None
) -> None:
    """Open a node to new runs again."""
    _set_cordon(*_locate(node, cluster, state_dir), False, reason, output, state_dir)


@nodes.command("give-up")
def give_up_node(
    node: NodeName,
    cluster: InCluster = "",
    dry_run: DryRun = False,
    fail: Fail = False,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Place a node's jobs again. Each may run twice until its old run is stopped."""
    if dry_run:
        _list_open(*_locate(node, cluster, state_dir), output, state_dir)
    else:
        _give_up(*_locate(node, cluster, state_dir), False, fail, reason, output, state_dir)


def services(output: Output = "table", state_dir: StateDir = None) -> None:
    """List the copies of the services, with their versions."""
    found = call("admin", "ListServices", state_dir).services
    if output == "json":
        print_json_array(
            {
                "service": each.service,
                "cluster": each.cluster or None,
                "address": each.address,
                "version": each.version or None,
                "message": each.message,
                "counters": dict(sorted(each.counters.items())),
            }
            for each in found
        )
        return
    states = ["serving" if each.version else f"no answer: {each.message}" for each in found]
    print_table(
        ("SERVICE", "CLUSTER", "ADDRESS", "VERSION", "STATUS"),
        ((each.service, each.cluster, each.address, each.version, s) for each, s in zip(found, states, strict=True)),
    )


def _set_cordon(cluster: str, node: str, cordoned: bool, reason: str, output: str, state_dir: Path | None) -> None:
    call("admin", "SetCordon", state_dir, cluster=cluster, node=node, cordoned=cordoned, reason=reason)
    if output == "json":
        print_json({"cluster": cluster, "node": node or None, "cordoned": cordoned})
    else:
        print(harmless(f"{'cordoned' if cordoned else 'uncordoned'} {_title(cluster, node)}"))


def _list_open(cluster: str, node: str, output: str, state_dir: Path | None) -> None:
    from berth.cli.jobs.views.jobs import print_jobs

    if not cluster:  # A filter would take it for every cluster.
        raise InvalidRequestError('the cluster\'s name is empty; "berth clusters" shows the names', "NO_CLUSTER")
    with connect(state_dir) as client:
        jobs = list(client.list(cluster=cluster, node=node, states=("committing", "placed", "running")))
    if output == "json":
        print_json({"cluster": cluster, "node": node or None, "run_count": len(jobs), "job_ids": [j.id for j in jobs]})
        return
    if jobs:
        print_jobs(jobs)
    print(harmless(f"would give up {counted(len(jobs), 'run')} on {_title(cluster, node)}"))


def _give_up(
    cluster: str, node: str, force: bool, fail: bool, reason: str, output: str, state_dir: Path | None
) -> None:
    from berth._requests import new_request_id

    fields = {"cluster": cluster, "node": node, "force": force, "fail": fail, "reason": reason}
    try:
        count = call("admin", "GiveUp", state_dir, request_id=new_request_id(), **fields).run_count
    except SubmitUnknownError as error:
        cause = str(error).rpartition("\n")[0]  # Its last line is advice on submitting.
        raise BerthError(f"{cause}\nThe runs may or may not have been given up. Repeat this.", error.reason) from None
    if output == "json":
        print_json({"cluster": cluster, "node": node or None, "run_count": count})
    else:
        print(harmless(f"gave up {counted(count, 'run')} on {_title(cluster, node)}"))


def _locate(name: str, cluster: str, state_dir: Path | None) -> tuple[str, str]:
    from berth._fleet import node_names

    cluster, name = node_names.split(name, cluster)
    if cluster:
        return cluster, name
    with connect(state_dir) as client:
        return node_names.cluster_of(name, [*client._transport.pages("ListNodes", node_names.every_node())]), name


def _title(cluster: str, node: str) -> str:
    return f"node {cluster}/{node}" if node else f"cluster {cluster}"
