import berth
from tests.support.mesh import Mesh
from tests.support.simulated import reach, simulated


def test_a_job_run_as_movable_gives_way_to_a_gang(tmp_path):
    nodes = [(name, {"cpu": "8", "nvidia.com/gpu": "8"}, {"host": name}) for name in "abc"]
    with Mesh(tmp_path, {"clusters": [simulated(tmp_path, "lab", nodes)]}) as mesh:
        client = mesh.client()

        def run(*options):
            return mesh.cli("run", "--detach", *options, "--", "true").stdout.strip()

        blocker = run("--gpu", 5, "--node-selector", "host=a")
        fixed = run("--gpu", 3, "--node-selector", "host=a")
        for job_id in (blocker, fixed):
            reach(client, job_id, "running")
        movable = run("--gpu", 2, "--movable")
        assert reach(client, movable, "running").node != "a"
        client.cancel([blocker])
        reach(client, blocker, "cancelled")
        gang = run("--gpu", 8, "--gang", 2)

        plan = client.plan_moves(make_room=gang)
        assert [(move.subject, move.target) for move in plan.moves] == [(movable, "a")]
        client.apply_plan(plan.id)
        *_, ended = client.watch_plan(plan.id)
        assert ended.state is berth.PlanState.SUCCEEDED
        reach(client, gang, "running")
        assert client.get(movable).node == "a"
