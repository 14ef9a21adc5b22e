from berth import JobSpec
from tests.support.simulated import reach, simulated
from tests.support.traps import INJECTED


def test_each_pool_scores_filters_and_reserves_with_its_own_plugins(make_mesh, tmp_path):
    def nodes(pool):
        return [(f"{pool}{grade}", {"cpu": 8}, {"berth/pool": pool, "grade": str(grade)}) for grade in (10, 50, 90)]

    diary = tmp_path / "diary"
    pools = [
        {"name": "plain", "samplingPlugins": {"score": ["ResourcesFit"]}},
        {
            "name": "picky",
            "samplingPlugins": {"score": []},
            "plugins": {"score": ["Grade"], "reserve": ["Diary"]},
            "bindingPlugins": {"checkConflicts": ["Contested"]},
            "pluginsConfig": [{"name": "Diary", "config": {"path": str(diary)}}],
        },
    ]
    clusters = [simulated(tmp_path, "east", nodes("plain") + nodes("picky"))]
    client = make_mesh(
        {"pools": pools, "defaultPool": "plain", "clusters": clusters}, env={"PYTHONPATH": INJECTED}
    ).client()

    def place(pool):
        job = JobSpec(["true"], requests={"cpu": 1}, labels={"contested": "90"}, pool=pool)
        return reach(client, client.submit(job), "running")

    plain, picky = [place("plain") for _ in range(3)], [place("picky") for _ in range(3)]
    assert sorted(job.node for job in plain) == ["plain10", "plain50", "plain90"]
    assert [job.node for job in picky] == ["picky50"] * 3
    assert {line.split()[0] for line in diary.read_text().splitlines()} == {job.id for job in picky}
