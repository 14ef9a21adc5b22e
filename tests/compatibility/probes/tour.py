"""Uses every command that prints JSON on a fresh mesh, and prints the answers. One that fails leaves its error."""

import json
import os
from pathlib import Path
from unittest import mock

import berth
from tests.compatibility.probes.command_line import CommandError, berth_json
from tests.compatibility.probes.workload import job_on, reach, start_movable, worker_has_joined
from tests.support.mesh import wait_until

_POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "from-a-file", "annotations": {"berth/cluster-selector": "site=here"}},
    "spec": {"containers": [{"name": "main", "command": ["true"]}]},
}
answers = {}


def ask(command, *arguments, about=""):
    step = f"berth {command}" + (f" ({about})" if about else "")
    assert step not in answers, step
    try:
        answers[step] = {"json": berth_json(command, *arguments)}
    except CommandError as error:
        answers[step] = {"error": str(error)}
    return answers[step].get("json")


def jobs(client):
    Path("pod.json").write_text(json.dumps(_POD))
    (from_file,) = ask("submit", "pod.json")["ids"]
    ask("wait", from_file)
    on_worker = ask("run", "-d", "--cpu", "1", "-l", "a=b", "--cluster-selector", "site=metal", "--", "true")["id"]
    ask("wait", on_worker, about="on a worker")

    sweep = client.submit(job_on("here", "sweep", "exit $JOB_COMPLETION_INDEX", group=berth.GroupSpec(2)))
    client.wait(sweep, timeout=60)
    ask("get", sweep, about="a sweep that failed")
    ask("retry", sweep, "--failed")
    client.wait(sweep, timeout=60)
    ask("watch", sweep)

    too_large = client.submit(job_on("what-if", "too-large", requests={"cpu": 100}))
    wait_until(lambda: client.explain(too_large).rejections)
    ask("why", too_large)
    if hasattr(client, "explain_pool"):  # The first release explains only jobs.
        ask("why", "--pool", client.get(too_large).pool, about="a pool")
    if hasattr(client, "graph"):  # The first release has no pipelines.
        client.submit(job_on("here", "follower", after=too_large))
        ask("graph", too_large)
    if hasattr(client, "hold"):  # The first release changes no job.
        ask("hold", too_large)
        ask("update", too_large, "--priority", "60")
        ask("release", too_large)
    ask("cancel", too_large, "--reason", "too large")
    reach(client, too_large, "cancelled")
    ask("get", too_large, about="a cancelled job")
    ask("list")
    ask("list", "--groups", about="groups")
    if hasattr(client, "download"):  # The first release has no files.
        kept = client.wait(client.submit(job_on("here", "kept", "echo 1 > out", keep=["out"])), timeout=60)
        ask("download", kept.id)
        ask("files")


def moves(client):
    start_movable(client, "a")
    reach(client, client.submit(job_on("what-if", "fixed", node_selector="rack=a", requests={"cpu": 1})), "running")
    ask("top")
    plan = ask("moves plan", "--cluster", "what-if", "--drain", "a")["id"]
    ask("moves show", plan)
    ask("moves apply", plan)
    ask("moves watch", plan)
    ask("moves list")

    # A job that is slow to stop keeps its plan under way.
    slow = {"annotations": {"simulated.berth/stop-seconds": "3600"}}
    for name, node in (("first", "b"), ("second", "c")):
        move = {"pod": start_movable(client, node, **slow), "workload": name, "from": node, "to": "d"}
        Path(f"{name}.json").write_text(json.dumps({"moves": [move]}))
    ask("moves order", "first.json")
    plan = ask("moves plan", "--cluster", "what-if", "--file", "first.json", about="named moves")["id"]
    ask("moves apply", plan, "--stream", "--detach", about="detached")
    wait_until(lambda: client.get_plan(plan).moves[0].state != "waiting")
    ask("moves pause", plan)
    ask("moves join", plan, "second.json")
    ask("moves resume", plan)
    ask("moves cancel", plan)
    if hasattr(client, "drain"):  # The first release drains only with a plan.
        ask("drain", "what-if/b")


def sharing(client):
    for kind in ("quota", "share"):
        ask(f"{kind} set", client.usage().user, "cpu=64", "memory=1Ti", "--reason", "a deadline")
        ask(f"{kind} get")
    ask("usage")
    if hasattr(client, "accounting"):  # The first release has none.
        ask("accounting", "--since", "1d")
    ask("usage", "--all", about="all users")
    for kind in ("quota", "share"):
        ask(f"{kind} delete", client.usage().user, "memory", "--reason", "not needed")
    for change in ("pause", "stop", "start"):
        ask(f"pools {change}", "spare")
    ask("pools")
    if hasattr(client, "apply_state"):  # The first release has no declared state.
        Path("teams.yaml").write_text("pools: {spare: {state: paused, quotas: {ada: {cpu: 4}}}}")
        ask("apply", "-f", "teams.yaml", "--dry-run")
    ask("token create", "ada", "--name", "laptop", "--expires", "30d")
    ask("token revoke", "laptop", "--user", "ada")
    ask("token list")
    ask("audit", "--since", "1h")
    if hasattr(client, "whoami"):  # The first release has no sign-in.
        ask("whoami")


def fleet(client):
    wait_until(lambda: all(cluster.ready and cluster.capacity for cluster in client.clusters()))
    for command in ("clusters", "nodes", "hosts", "offers"):
        ask(command)
    # From afar. Beside the ledger, a release's doctor opens it, and rightly says that it cannot read a later format.
    state = Path(os.environ["BERTH_STATE_DIR"])
    remote = {f"BERTH_{name.upper()}": (state / name).read_text().strip() for name in ("address", "token")}
    with mock.patch.dict(os.environ, remote):
        ask("doctor")
    for service in ask("services") or ():
        service["counters"].clear()  # The manual says that they may be renamed.
    ask("offers expire", "--all")
    for host in filter(None, (ask("hosts disable", "one", "--for", "1h"), ask("hosts enable", "one"))):
        host["offered"].clear()  # The worker may or may not have made its next offer yet.
    ask("hosts invite", "spare", "--cluster", "metal")
    ask("hosts revoke", "spare")
    wait_until(lambda: berth_json("autoscale")[0]["last_action"])
    ask("autoscale")
    ask("autoscale set", "small", "maxIdle=4", "machine.cpu=8", "machine.memory=8Gi")
    ask("autoscale delete", "small")
    ask("autoscale reset", "small")
    for change in ("cordon", "uncordon"):
        ask(f"clusters {change}", "what-if")
        ask(f"nodes {change}", "what-if/d")
    ask("nodes give-up", "what-if/d")
    ask("clusters give-up", "what-if", "--force")
    ask("clusters invite", "edge", "--label", "region=eu")
    ask("clusters revoke", "edge")


if __name__ == "__main__":
    with berth.Client() as client:
        wait_until(lambda: worker_has_joined(client))
        for part in (jobs, moves, sharing, fleet):
            part(client)
    print(json.dumps(answers))
