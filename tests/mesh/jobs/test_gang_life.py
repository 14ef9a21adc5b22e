"""Gangs of real processes from submission to end, through the command line."""

import json
import re

from berth import GroupSpec
from tests.support.jobs import gang_pod, shell, too_large, until_exists
from tests.support.mesh import wait_until
from tests.support.simulated import reach

MESH_CONFIG = {"clusters": [{"name": "here", "connector": "local", "capacity": {"cpu": 8}}]}
SMALL = {"cpu": "10m"}


def test_a_gang_fails_with_the_code_and_name_of_the_member_that_caused_it(mesh, tmp_path):
    scripts = {
        "first": f"touch {tmp_path}/0; exec sleep 600",
        "second": f"{until_exists(tmp_path / '0')}; {until_exists(tmp_path / '2')}; echo bad shard >&2; exit 7",
        "third": f"touch {tmp_path}/2; exec sleep 600",
    }
    pods = [gang_pod(name, "train", 3, script=script) for name, script in scripts.items()]
    result = mesh.cli("submit", "--wait", "-", input="\n---\n".join(map(json.dumps, pods)), check=False)

    (gang_id,) = result.stdout.split()
    assert result.returncode == 3
    assert re.search(rf'gang {gang_id} failed: rank 1, "second", failed .* with exit code 7', result.stderr)
    gang = mesh.json("get", gang_id)
    assert (gang["state"], gang["exit_code"], gang["group"]["first_failure"]["name"]) == ("failed", 7, "second")
    first, second, third = mesh.client().list(group=gang_id)
    for member in (first, third):
        assert (member.state, member.runs[-1].end_reason) == ("cancelled", "group_failed")
        assert member.message.startswith("stopped by Berth")
    assert mesh.cli("logs", second.id).stdout == "bad shard\n"
    assert mesh.cli("logs", gang_id).stdout == "[1] bad shard\n"


def test_a_retry_runs_every_member_again_and_run_shows_both_attempts(mesh, tmp_path):
    gate, failed = tmp_path / "gate", tmp_path / "failed"
    fail_once = f"[ -e {failed} ] || {{ {until_exists(gate)}; touch {failed}; exit 5; }}"
    script = f'echo "$BERTH_RANK/$BERTH_GANG_SIZE"; [ $BERTH_RANK = 0 ] || {fail_once}'
    process = mesh.spawn("run", "--gang", 2, "--retries", 1, "--name", "again", "--", "sh", "-c", script)
    client = mesh.client()
    wait_until(lambda: "again-0" in [job.name for job in client.list(states=["succeeded"])])
    gate.touch()

    output, _ = process.communicate(timeout=60)
    assert (process.returncode, sorted(output.splitlines())) == (0, ["[0] 0/2", "[0] 0/2", "[1] 1/2", "[1] 1/2"])


def test_cancelling_one_member_cancels_the_gang_and_a_retry_starts_it_whole(mesh):
    client = mesh.client()
    gang_id = client.submit(shell("exec sleep 600", requests=SMALL, group=GroupSpec(2, gang=True)))
    members = [reach(client, member.id, "running").id for member in client.list(group=gang_id)]

    mesh.cli("cancel", members[0])
    assert mesh.cli("wait", gang_id, check=False).returncode == 4
    assert mesh.json("retry", members[1])["count"] == 2
    assert [len(reach(client, member, "running").runs) for member in members] == [2, 2]
    client.cancel(gang_id)
    assert client.wait(gang_id).group.counts["cancelled"] == 2


def test_a_waiting_gang_is_shown_and_cancelled_as_one(mesh):
    gang_id = mesh.client().submit(too_large(group=GroupSpec(3, gang=True)))
    assert re.search(rf"Gang: +{gang_id}\n.*Members: +3: 3 queued", mesh.cli("get", gang_id).stdout, re.DOTALL)
    assert mesh.json("cancel", gang_id)["count"] == 3
    assert mesh.client().get(gang_id).state == "cancelled"
