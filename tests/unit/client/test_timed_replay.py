import csv
import json
from pathlib import Path

import pytest

from berth.cli.replay import replay
from berth_core.errors import InputError

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
HEADER = "name,user,arrival_time,run_time,time_limit,cpu_milli,members,priority"


@pytest.fixture
def play(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def play(*rows, nodes=("n1,4,110",), settings=None, jobs="jobs.csv", **options):
        Path("nodes.csv").write_text("\n".join(["name,cpu,pods,memory", *(f"{node},1Gi" for node in nodes)]))
        Path(jobs).write_text("\n".join([HEADER, *rows] if jobs.endswith(".csv") else rows))
        if settings:
            Path("own.yaml").write_text(settings)
        options = {"config": settings and ["own.yaml"], "output": "json", "timed": True} | options
        replay(Path("nodes.csv"), Path(jobs), placements=Path("out.csv"), **options)
        out, err = capsys.readouterr()
        return json.loads(out) if options["output"] == "json" else out, err

    return play


def placements(*columns):
    with open("out.csv") as stream:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(stream)]


def test_waits_slowdown_and_utilisation_follow_from_the_runs(play):
    result, _ = play("a,x,1000,100,,4000", "b,y,1040,100,,2000", "c,y,1060,5,,1000")
    assert placements("job", "start", "end") == [("a", "1000", "1100"), ("b", "1100", "1200"), ("c", "1100", "1105")]
    assert (result["mean_wait_seconds"], result["longest_wait_seconds"]) == (100 / 3, 60)
    assert result["mean_bounded_slowdown"] == pytest.approx((1 + 160 / 100 + 45 / 10) / 3)
    assert result["utilisation"] == {"cpu": pytest.approx((400 + 200 + 5) / 800)}
    periods = result["utilisation_over_time"]
    assert periods[0] == {"start": 1000, "end": 1002, "cpu": 1}
    assert [period["cpu"] for period in periods[50:54]] == [0.75, 0.75, 0.625, 0.5]
    sizes = [(each["size"], each["mean_wait_seconds"]) for each in result["waits_by_size"]]
    assert sizes == [("1 CPU", 40), ("2 CPUs", 60), ("3-4 CPUs", 0)]
    assert [(each["user"], each["mean_wait_seconds"]) for each in result["waits_by_user"]] == [("y", 50), ("x", 0)]


def test_shares_wait_for_room_on_one_device_and_count_as_their_part(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("nodes.csv").write_text("name,cpu,memory,gpu\nn1,8,1Gi,2")
    rows = ["whole,0,100,1,1000,", "a,1,49,1,600,", "b,2,68,1,400,", "c,3,50,1,500,", "gang,100,100,1,700,2"]
    rows = ["name,arrival_time,run_time,num_gpu,gpu_milli,members,cpu_milli", *(f"{row},100" for row in rows)]
    Path("jobs.csv").write_text("\n".join(rows))
    replay(Path("nodes.csv"), Path("jobs.csv"), timed=True, shared_gpus=True, placements=Path("out.csv"), output="json")
    assert placements("job", "start", "gpus") == [
        ("whole", "0", "0"),
        ("a", "1", "1"),
        ("b", "2", "1"),
        ("c", "50", "1"),
        ("gang", "100", "0"),
        ("gang", "100", "1"),
    ]
    used = 100 + 49 * 0.6 + 68 * 0.4 + 50 * 0.5 + 200 * 0.7
    assert json.loads(capsys.readouterr().out)["utilisation"]["nvidia.com/gpu"] == pytest.approx(used / 400)


def test_a_run_is_cut_at_its_limit_with_no_grace(play):
    result, _ = play("a,x,0,500,60,4000", "b,x,1,10,10,4000")
    assert placements("start", "end") == [("0", "60"), ("60", "70")]
    assert result["timed_out"] == 1


def test_a_pools_default_and_greatest_time_limit_apply(play):
    settings = "pools: [{name: default, defaultTimeLimitSeconds: 30, maxTimeLimitSeconds: 100}]"
    result, errors = play("open,x,0,500,,1000", "greedy,x,0,5,101,1000", settings=settings)
    assert placements("job", "end") == [("open", "30")]
    assert result["refused"] == 1
    assert "would refuse 1 job, which the figures leave out: greedy" in errors


@pytest.mark.parametrize(("half_life", "first"), [("null", "again"), (1000, "newcomer")])
def test_a_pools_half_life_applies(play, half_life, first):
    settings = f"pools: [{{name: default, usageHalfLifeSeconds: {half_life}, keepRoomAfterSeconds: 999}}]"
    play("a,x,0,100,,4000", "again,x,1,10,,4000", "newcomer,y,2,10,,4000", settings=settings)
    assert (first, "100") in placements("job", "start")


def test_a_higher_priority_goes_first(play):
    play("a,x,0,10,,4000", "low,x,1,10,,4000,,10", "high,x,2,10,,4000,,90")
    assert placements("job", "start") == [("a", "0"), ("low", "20"), ("high", "10")]


def test_a_logs_job_spans_nodes_only_as_a_gang(play):
    log = "12 5 0 60 2 -1 -1 2 90 -1 1 7 7 -1 -1 -1 -1 -1"
    options = {"jobs": "log.swf", "nodes": ("n1,1,110", "n2,1,110"), "report": Path("report.html")}
    result, errors = play(log, **options)
    assert (result["placed"], result["unplaced"], result["mean_wait_seconds"]) == (0, 1, None)
    assert "leave out: 12. Only a gang spans nodes: use --gangs" in errors
    assert play(log, gangs=True, **options)[0]["placed"] == 1
    assert sorted(placements("job", "node", "start", "end")) == [("12", "n1", "5", "65"), ("12", "n2", "5", "65")]


def test_a_job_that_can_never_fit_holds_up_nobody(play):
    result, errors = play("huge,x,0,10,,5000", "later,x,999999,10,,4000")
    assert (result["unplaced"], result["longest_wait_seconds"]) == (1, 0)
    assert errors.endswith("leave out: huge.\n")


def test_it_warns_when_pod_slots_run_out_before_cpus(play):
    rows = [f"j{index},x,0,10,,1000" for index in range(5)]
    assert "n1 used all its 2 pod slots" in play(*rows, nodes=("n1,4,2",))[1]
    assert play(*rows, nodes=("n1,4,4",))[1] == ""


def test_configurations_are_compared_and_settings_without_effect_are_named(play):
    settings = "{percentageOfClustersToSample: 50, pools: [{name: default, preemption: {}}]}"
    results, errors = play("a,x,0,10,,1000", settings=settings, config=["defaults", "own.yaml"])
    assert [result["config"] for result in results] == ["defaults", "own.yaml"]
    assert placements("config", "job") == [("defaults", "a"), ("own.yaml", "a")]
    assert "with own.yaml, a timed replay does not act on percentageOfClustersToSample" in errors
    assert "with own.yaml, preemption has no effect" in errors
    assert "with defaults" not in errors


def test_the_report_stays_small_and_names_stay_text(play):
    rows = [f"=j{index},<b>\x1b{index},{index},1,,1000" for index in range(200)]
    printed, _ = play(*rows, report=Path("report.html"), output="table")
    page = Path("report.html").read_text()
    assert "<dt>&lt;b&gt;\\x1b0</dt>" in page
    assert "<b>" not in page
    assert "\x1b" not in page + printed
    assert len(page) < 100_000
    assert "10 of 200 users" in printed
    assert placements("job")[0] == ("'=j0",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_dir": Path("state")}, "a timed replay starts no mesh"),
        ({"gangs": True}, "the column members"),
        ({"gangs": True, "timed": False}, "Add --timed"),
        ({"report": Path("jobs.csv")}, "one of the replay's inputs"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(play, options, message):
    with pytest.raises(InputError, match=message):
        play("a,x,0,10,,1000", **options)


def test_the_example_history_is_replayed_on_the_example_nodes(capsys):
    replay(EXAMPLES / "nodes.csv", EXAMPLES / "history.csv", timed=True, output="json")
    result = json.loads(capsys.readouterr().out)
    assert (result["placed"], result["unplaced"], result["skipped"]) == (7, 0, 0)
    assert result["waits_by_size"][-1]["size"] == "9-16 GPUs"
    assert result["waits_by_size"][-1]["mean_wait_seconds"] > 0
