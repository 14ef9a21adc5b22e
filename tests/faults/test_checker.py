"""Each rule of the chaos checker can fail, and what is allowed passes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults import report
from tests.faults.checker import RULES, check, main
from tests.faults.rules.device_rules import GPU, SHARE
from tests.faults.rules.facts import Facts

# By job. The gang's two shares fill the GPU that the last job then has to itself.
GPUS = {6: {SHARE: 300}, 7: {SHARE: 700}, 8: {GPU: 1}}


def start(uid, job, time, cpu=2):
    place = {"node": "n", "requests": {"cpu": cpu} | GPUS.get(job, {}), "gpus": [0] * (job in GPUS)}
    return {"event": "start", "uid": uid, "job": job, "time": time} | place


def end(uid, job, time, reason):
    return {"event": "end", "uid": uid, "job": job, "node": "n", "reason": reason, "time": time}


def job(number, name, state, *runs, group="", index=0, finished=0):
    runs = [{"cluster": cluster, "node": "n", "uid": uid, "reason": reason} for cluster, uid, reason in runs]
    for run in runs:
        run.update(recorded=0, started=0, ended=0)
    place = {"index": index, "finished": finished}
    return {"id": str(number), "name": name, "state": state, "group": group, "runs": runs} | place


def asked(name, retries=0, members=0, gang=False):
    return {"name": name, "requests": {"cpu": 2}, "retries": retries, "members": members, "gang": gang}


def submit(request, user, jobs, *answers):
    noted = {"request": request, "user": user, "jobs": jobs, "answers": list(answers)}
    return noted | ({"acknowledged": 0} if answers else {})


def plan(state, move_state):
    return {"state": state, "moves": [{"job": "8", "state": move_state}]}


def runs_of(*reasons, prefix):
    return [("c", f"{prefix}{number}", reason) for number, reason in enumerate(reasons, 1)]


def sound():
    """A retry in another cluster, a cancel, and a group. Node n of "a" is exactly full from time 1 to 2.

    In "c", a gang is preempted, fails and succeeds, and then a job with no retries is preempted and succeeds.
    That job has waited for the gang, which fills their user's quota.
    """
    in_use = {"count": 2, "cpu": 4}
    return {
        "submits": [
            submit("r1", "team-a", [asked("flop", retries=1), asked("stop")], ["1", "2"], ["1", "2"]),
            submit("r2", "team-b", [asked("sweep", members=1)], ["3"]),
            submit("r4", "vision", [asked("gang", retries=1, members=2, gang=True), asked("meek")], ["5", "8"]),
        ],
        "quotas": {
            "team-a": {"count": 2},
            "default": {"count": 1, "cpu": 4, GPU: 1},
            "vision": {"count": 2},
            "": {"count": 3},
        },
        "books": [
            {"usage": {"team-a": dict(in_use), "": dict(in_use)}, "open_runs": ["1", "2"], "holds": ["4"]},
            {"usage": {}, "open_runs": [], "holds": []},
        ],
        "failures": {"1": 2, "6": 1, "7": 1},
        "victims": ["x1", "y1", "z1"],
        "cancels": ["2"],
        "plans": {},
        "reads": [{"id": "2", "state": "cancelled", "time": 4}],
        "jobs": [
            job(1, "flop", "failed", ("a", "u0", "reservation_lost"), ("a", "u1", "failed"), ("b", "u2", "failed")),
            job(2, "stop", "cancelled", ("a", "u3", "cancelled")),
            job(3, "sweep", "succeeded"),
            job(5, "gang", "succeeded"),
            job(6, "gang-0", "succeeded", *runs_of("preempted", "failed", "completed", prefix="x"), group="5"),
            job(7, "gang-1", "succeeded", *runs_of("preempted", "group_failed", "completed", prefix="y"), group="5"),
            job(8, "meek", "succeeded", *runs_of("preempted", "completed", prefix="z")),
            job(4, "sweep-0", "succeeded", ("a", "u4", "completed"), group="3"),
        ],
        "journals": {
            "a": [
                *(start("u1", 1, 0), start("u3", 2, 1), end("u1", 1, 2, "failed"), start("u4", 4, 2)),
                *(end("u3", 2, 3, "cancelled"), end("u4", 4, 5, "completed")),
            ],
            "b": [start("u2", 1, 2), end("u2", 1, 3, "failed")],
            "c": [
                *(start("x1", 6, 10), start("y1", 7, 10), end("x1", 6, 11, "cancelled"), end("y1", 7, 11, "cancelled")),
                *(start("x2", 6, 12), start("y2", 7, 12), end("x2", 6, 13, "failed"), end("y2", 7, 14, "cancelled")),
                *(start("x3", 6, 15), start("y3", 7, 15), end("x3", 6, 16, "completed"), end("y3", 7, 99, "completed")),
                *(start("z1", 8, 100), end("z1", 8, 101, "cancelled")),
                *(start("z2", 8, 102), end("z2", 8, 103, "completed")),
            ],
        },
        "nodes": {name: {"n": {"cpu": 4, GPU: 2}} for name in "abc"},
        "clusters": [{"name": name, "ready": True, "runs": 0, "reserved": 0, "used": {"cpu": 0}} for name in "abc"],
        "troubles": [],
    }


def unanswered(history, *names):
    history["submits"].append(submit("r3", "team-a", list(map(asked, names))))


def store(history, name):
    history["jobs"].append(job(9, name, "cancelled"))
    history["cancels"].append("9")


def cancel_the_group_early(history):
    history["reads"].append({"id": "3", "state": "cancelled", "time": 4})


def named(history, name):
    return next(job for job in history["jobs"] if job["name"] == name)


def line(history, event, uid):
    return next(entry for entry in history["journals"]["c"] if (entry["event"], entry["uid"]) == (event, uid))


def upgrade(history, after):
    """The release, which numbers no GPUs, has started this run and all before it."""
    history["upgraded"] = {"c": line(history, "start", after)["time"] + 0.5}
    line(history, "start", after).pop("gpus")


def take_a_gpu_from_the_release(history):
    upgrade(history, after="z1")
    history["nodes"]["c"]["n"][GPU] = 1
    swap_lines(history, ("end", "z1"), ("start", "z2"))


def never_start(history, uid):
    history["journals"]["c"] = [entry for entry in history["journals"]["c"] if entry["uid"] != uid]


def swap_lines(history, one, other):
    journal = history["journals"]["c"]
    first, second = (journal.index(line(history, *each)) for each in (one, other))
    journal[first], journal[second] = journal[second], journal[first]


def wait(history, name, *after):
    entries = (entry for submit in history["submits"] for entry in submit["jobs"])
    next(entry for entry in entries if entry["name"] == name)["after"] = after


def never_ran(history, state, *after, finished=200, members=0):
    """Add a job or a sweep that waited. "flop" ends at time 3, "stop" too, "sweep" at 5 and "gang" at 99."""
    entry = asked("late", members=members) | {"after": after}
    history["submits"].append(submit("r5", "team-a", [entry], ["20"]))
    history["jobs"].append(job(20, "late", state, finished=finished))
    for index in range(members):
        history["jobs"].append(job(21 + index, f"late-{index}", state, group="20", index=index, finished=finished))


def follow_a_sweep(history, state, index=0):
    """The sweep's only member, which starts at time 2, waits for each of two that ended at time 1."""
    never_ran(history, "cancelled", finished=1, members=2)
    history["cancels"].append("20")
    named(history, f"late-{index}").update(state=state)
    wait(history, "sweep", ("each", ["late"]))


def lend(history, time_limit):
    """Job 2 starts in held room a second after job 1, which is in the holder's way and has a limit of a minute."""
    history["loans"] = [{"holder": "8", "cluster": "a", "node": "n", "since": 0.5, "until": 1.5}]
    for entry, limit in zip(history["submits"][0]["jobs"], (60, time_limit), strict=True):
        entry["time_limit"] = limit


def pass_files(history, **second_run_saw):
    """Job 1 has a checkpoint, and the results of job 8 as an input. Return the downloads."""
    history["submits"][2]["jobs"][1]["files"] = {"upload": "abc", "checkpoint": False}
    history["submits"][0]["jobs"][0]["files"] = {"upload": "def", "checkpoint": True, "input": "meek"}
    first = history["journals"]["a"][2]["saw"] = {"upload": "def", "input": "z2 abc", "checkpoint": ""}
    history["journals"]["b"][1]["saw"] = first | {"checkpoint": "u1"} | second_run_saw
    return history.setdefault("downloads", {"8": {"results": "z2 abc", "log": "z2 abc"}})


def cordon(history, closed, node="n"):
    named(history, "flop")["runs"][2]["recorded"] = 1.9
    history["cordons"] = [{"cluster": "b", "node": node, "closed": closed, "opened": 5}]


def give_up(history, **order):
    """Job 8's first run is given up at time 100.5, and lives on past the start of its second. Return the job."""
    history["victims"].remove("z1")
    line(history, "end", "z1").update(time=102.5)
    named(history, "meek")["runs"][0].update(reason="given_up", recorded=99.9, started=100, ended=100.5)
    noted = {"cluster": "c", "node": "", "fail": False, "asked": 100.4, "back": 102, "confirmed": 103}
    history["give_ups"] = [noted | order]
    return history["submits"][2]["jobs"][1]


def skew(history, cpu_seconds, offset, member="b"):
    """The clock jumps in the middle of the run in "b". The ledger knew of that run for 2.5 s."""
    account(history, cpu_seconds)
    named(history, "flop").update(finished=4)
    named(history, "flop")["runs"][2]["recorded"] = 1.5
    history["jumps"] = [{"member": member, "time": 2.5, "offset": offset}, {"member": member, "time": 9, "offset": 0}]


def account(history, cpu_seconds):
    """In "b", team-a had 2 millicores for a second."""
    row = {"user": "team-a", "cluster": "b", "cpu_hours": cpu_seconds / 3600, "gpu_hours": 0, "memory_gib_hours": 0}
    history["accounting"] = {"at the end": [row]}


FLAWS = [
    ("left-over", "the pod flop-1 is still there", lambda h: h.update(pods=["flop-1"])),
    ("misaccounted", "5.56667e-07 cpu_hours in b", lambda h: account(h, 0.002004)),
    ("misaccounted", "5.54444e-07 cpu_hours in b", lambda h: account(h, 0.001996)),
    ("misaccounted", "vision has 0 gpu_hours in c", lambda h: account(h, 0.002)),
    ("started-early", "4.000 s before its success", lambda h: wait(h, "stop", ("success", ["sweep"]))),
    ("started-early", "before its any", lambda h: wait(h, "sweep", ("any", ["flop"]))),
    ("started-early", "6 started", lambda h: wait(h, "gang", ("failure", ["flop", "meek"]))),
    ("started-early", "success condition is ruled out", lambda h: wait(h, "meek", ("success", ["gang", "stop"]))),
    ("started-early", "failure condition is ruled out", lambda h: wait(h, "meek", ("failure", ["gang", "stop"]))),
    ("started-early", "each condition is ruled out", lambda h: follow_a_sweep(h, "succeeded", index=1)),
    ("started-early", "is open", lambda h: (never_ran(h, "queued"), wait(h, "meek", ("any", ["late"])))),
    ("waited-in-vain", "conditions are met", lambda h: never_ran(h, "queued", ("failure", ["flop", "gang"]))),
    ("waited-in-vain", "is ruled out", lambda h: never_ran(h, "queued", ("any", ["gang"]), ("success", ["stop"]))),
    ("waited-in-vain", "21 still waits", lambda h: never_ran(h, "queued", ("each", ["sweep"]), members=1)),
    ("waited-in-vain", "could still", lambda h: never_ran(h, "cancelled", ("any", ["stop"]))),
    ("waited-in-vain", "could still", lambda h: never_ran(h, "cancelled", ("failure", ["gang"]), finished=50)),
    ("disagrees", "20 is cancelled", lambda h: never_ran(h, "cancelled", ("success", ["gang"]))),
    ("lost", "is not there", lambda h: h["jobs"].pop(0)),
    ("lost", "is not there", lambda h: h["jobs"][0].update(name="another")),
    ("lost", "0 of its 1 members", lambda h: h["jobs"].pop()),
    ("lost", "1 ids for 2 jobs", lambda h: h["submits"][0]["answers"][0].pop()),
    ("lost", "only a part", lambda h: (unanswered(h, "x", "y"), store(h, "x"))),
    ("doubled", "different answers", lambda h: h["submits"][1]["answers"].append(["9"])),
    ("doubled", "stored 2 times", lambda h: store(h, "stop")),
    ("doubled", "more than any client", lambda h: store(h, "stranger")),
    ("doubled", "more than any client", lambda h: h["jobs"].append(job(9, "sweep-1", "failed", group="3"))),
    ("unfinished", "still queued", lambda h: h["jobs"][0].update(state="queued")),
    ("two-live-runs", "u2 while u1", lambda h: h["journals"]["b"][0].update(time=1.9)),
    ("started-twice", "u2 2 times", lambda h: h["journals"]["b"].append(start("u2", 1, 8))),
    ("too-many-starts", "with 0 retries", lambda h: h["submits"][0]["jobs"][0].update(retries=0)),
    ("overbooked", "to 4 cpu", lambda h: h["nodes"]["a"]["n"].update(cpu=3)),
    ("overbooked", "to 1 gpu", lambda h: h["journals"]["b"][0]["requests"].update(gpu=1)),
    ("gpu-overfilled", "GPU 0 of c/n to 1001", lambda h: line(h, "start", "x2")["requests"].update({SHARE: 301})),
    ("whole-gpu-shared", "y3, z1 at once", lambda h: swap_lines(h, ("end", "y3"), ("start", "z1"))),
    ("whole-gpu-shared", "x1, y1 at once", lambda h: line(h, "start", "x1").update(requests={GPU: 1})),
    ("whole-gpu-shared", "z1, z2 at once", lambda h: swap_lines(h, ("end", "z1"), ("start", "z2"))),
    ("whole-gpu-shared", "z2 took one of the 1 GPUs", take_a_gpu_from_the_release),
    ("wrong-gpus", "x1 needs", lambda h: upgrade(h, after="x1")),  # A share.
    ("wrong-gpus", "got []", lambda h: line(h, "start", "x1").pop("gpus")),
    ("wrong-gpus", "got [2]", lambda h: line(h, "start", "x1").update(gpus=[2])),
    ("wrong-gpus", "got [0, 0]", lambda h: line(h, "start", "z1").update(requests={GPU: 2}, gpus=[0, 0])),
    ("over-quota", "y1 took vision to 1001", lambda h: line(h, "start", "x1")["requests"].update({SHARE: 301})),
    ("usage-drifted", "1 charges team-a", lambda h: h["books"][0]["usage"]["team-a"].update({SHARE: 250})),
    ("proves-nothing", "no shares", lambda h: [line(h, "start", uid).update(gpus=[1]) for uid in ("x1", "x2", "x3")]),
    ("alive-after-cancel", "u3", lambda h: h["reads"][0].update(time=2.9)),
    ("alive-after-cancel", "u3", lambda h: h["reads"][0].update(time=0.5)),
    ("alive-after-cancel", "u4", cancel_the_group_early),
    ("final-state-changed", "read as failed", lambda h: h["reads"][0].update(state="failed")),
    ("disagrees", "1 is succeeded", lambda h: h["jobs"][0].update(state="succeeded")),
    ("disagrees", "1 is failed", lambda h: h["submits"][0]["jobs"][0].update(retries=2)),
    ("disagrees", "no cancel", lambda h: h["cancels"].clear()),
    ("disagrees", "3 is failed", lambda h: h["jobs"][2].update(state="failed")),
    ("disagrees", "None in the ledger", lambda h: h["jobs"][1]["runs"].clear()),
    ("disagrees", "None in the journal", lambda h: h["jobs"][0]["runs"][0].update(reason="failed")),
    ("disagrees", "does not have it", lambda h: h["journals"]["b"].append(start("u9", 9, 8))),
    ("ended-by-accident", "u3 of job 2", lambda h: h["cancels"].clear()),
    ("ended-by-accident", "z1 of job 8", lambda h: h["victims"].remove("z1")),
    ("ended-by-accident", "says deleted", lambda h: named(h, "stop")["runs"][0].update(reason="deleted")),
    ("ended-by-accident", "says nothing", lambda h: named(h, "stop")["runs"].clear()),
    ("left-over", "1 reservations", lambda h: h["clusters"][0].update(reserved=1)),
    ("left-over", "1 runs", lambda h: h["clusters"][0].update(runs=1)),
    ("left-over", "'cpu': 2", lambda h: h["clusters"][0].update(used={"cpu": 2})),
    ("left-over", "does not say", lambda h: h["clusters"][0].update(ready=False)),
    ("left-over", "never ended", lambda h: h["journals"]["b"].pop()),
    ("too-many-starts", "5 started 2 times", lambda h: h["submits"][2]["jobs"][0].update(retries=0)),
    ("too-many-starts", "8 started 2 times", lambda h: named(h, "meek")["runs"][0].update(reason="cancelled")),
    ("disagrees", "preempted in the ledger", lambda h: line(h, "end", "z1").update(reason="failed")),
    ("disagrees", "group_failed in the", lambda h: named(h, "stop")["runs"][0].update(reason="group_failed")),
    ("over-quota", "u2 took team-a to 2 count", lambda h: h["quotas"]["team-a"].update(count=1)),  # In two clusters.
    ("over-quota", "vision to 4 cpu", lambda h: h["quotas"]["default"].update(cpu=3)),
    ("over-quota", "the pool to 3 count", lambda h: h["quotas"][""].update(count=2)),
    ("gang-in-part", "for 1 of its 2", lambda h: named(h, "gang-1")["runs"].pop()),
    ("gang-in-part", "spread over", lambda h: named(h, "gang-1")["runs"][0].update(cluster="a")),
    ("gang-in-part", "2 of gang 5 ran on in part for 67 s", lambda h: line(h, "end", "y2").update(time=80)),
    ("gang-in-part", "for ever", lambda h: h["journals"]["c"].remove(line(h, "end", "y2"))),
    ("gang-in-part", "3 of gang 5 ran on in part for 84 s", lambda h: never_start(h, "x3")),
    ("gang-in-part", "started again", lambda h: line(h, "start", "x3").update(time=13.5)),
    ("gang-in-part", "succeeded, though", lambda h: line(h, "end", "y3").update(reason="cancelled")),
    ("retry-taken", "8 failed 0 times", lambda h: h["failures"].update({"8": 1})),
    ("retry-taken", "6 failed 1 times", lambda h: h["failures"].update({"6": 2})),
    ("retry-taken", "8 is failed after 0", lambda h: named(h, "meek").update(state="failed")),
    ("retry-taken", "5 is failed after 1", lambda h: named(h, "gang").update(state="failed")),
    ("usage-drifted", "1 charges team-a", lambda h: h["books"][0]["usage"]["team-a"].update(cpu=2)),
    ("usage-drifted", "1 charges the pool", lambda h: h["books"][0]["usage"].pop("")),
    ("usage-drifted", "2 charges vision", lambda h: h["books"][1]["usage"].update(vision={"count": 1})),
    ("hold-left", "job 8", lambda h: h["books"][1]["holds"].append("8")),
    ("proves-nothing", "no gangs", lambda h: h["submits"][2]["jobs"][0].update(gang=False)),
    ("proves-nothing", "no preempted", lambda h: [never_start(h, uid) for uid in ("x1", "y1", "z1")]),
    ("proves-nothing", "held by a user's quota", lambda h: h.update(quotas={"": {"count": 3}})),
    ("proves-nothing", "held by a user's quota", lambda h: h["submits"][2].update(acknowledged=99.5)),  # None waited.
    ("miscounted-moves", "8 was stopped 1 times", lambda h: named(h, "meek")["runs"][0].update(reason="moved")),
    ("miscounted-moves", "0 times for 1", lambda h: h["plans"].update(p=plan("succeeded", "done"))),
    ("miscounted-moves", "still running", lambda h: h["plans"].update(p=plan("running", "waiting"))),
    ("started-while-held", "job 8", lambda h: h["submits"][2]["jobs"][1].update(released=101)),
    ("outstayed-loan", "u3 of job 2 took room held for job 8, and could delay it by 1 s", lambda h: lend(h, 60)),
    ("outstayed-loan", "for ever", lambda h: lend(h, 0)),
    ("wrong-files", "found the upload 'torn'", lambda h: pass_files(h, upload="torn")),
    ("wrong-files", "found the input ''", lambda h: pass_files(h, input="")),
    ("wrong-files", "found the checkpoint ''", lambda h: pass_files(h, checkpoint="")),
    ("wrong-files", "'z1 abc' as the results", lambda h: pass_files(h)["8"].update(results="z1 abc")),
    ("wrong-files", "'z2 ab' as the log", lambda h: pass_files(h)["8"].update(log="z2 ab")),
    ("placed-on-cordoned", "u2 was recorded on b/n", lambda h: cordon(h, 1.8)),
    ("placed-on-cordoned", "u2 was recorded on b/n", lambda h: cordon(h, 1.8, node="")),
    ("ran-again", "started 2 times", lambda h: give_up(h).update(at_most_once=True)),
    ("ran-again", "given up for good", lambda h: give_up(h, fail=True)),
    ("outlived-give-up", "z1 of job 8", lambda h: give_up(h, confirmed=102.4)),
    ("two-live-runs", "z2 while z1", lambda h: give_up(h, cluster="a")),
    ("two-live-runs", "z2 while z1", lambda h: give_up(h, asked=100.6)),
    ("two-live-runs", "z2 while z1", lambda h: [give_up(h), line(h, "start", "z2").update(time=100.2)]),
    ("disagrees", "refused in the ledger", lambda h: h["jobs"][0]["runs"][0].update(reason="refused")),
    ("trouble", "status 1", lambda h: h["troubles"].append("commit-0 ended with status 1")),
]


def test_a_sound_history_passes():
    assert check(sound()) == {}


@pytest.mark.parametrize(("rule", "words", "spoil"), FLAWS)
def test_a_flaw_breaks_its_rule(rule, words, spoil):
    history = sound()
    spoil(history)
    assert words in "\n".join(check(history)[rule])


def test_every_rule_has_a_flaw_that_breaks_it():
    assert {rule for rule, _, _ in FLAWS} == set(RULES)


def test_the_release_need_not_number_the_gpus_of_a_run():
    history = sound()
    upgrade(history, after="z1")
    assert check(history) == {}


def test_a_request_with_no_answer_may_or_may_not_have_been_stored():
    history = sound()
    unanswered(history, "maybe")
    assert check(history) == {}
    store(history, "maybe")
    assert check(history) == {}


@pytest.mark.parametrize("members", [0, 2])
@pytest.mark.parametrize("after", [("success", ["gang", "flop"]), ("failure", ["sweep", "stop"])])
def test_a_job_may_start_once_its_conditions_are_met_and_be_cancelled_once_one_is_ruled_out(after, members):
    history = sound()
    wait(history, "gang", ("success", ["sweep"]), ("failure", ["flop", "stop"]), ("any", ["stop"]))
    never_ran(history, "cancelled", after, finished=5, members=members)
    assert check(history) == {}


@pytest.mark.parametrize(("closed", "node"), [(1.95, "n"), (1.8, "other")])
def test_a_run_may_start_under_a_cordon_that_came_after_it_or_is_of_another_node(closed, node):
    history = sound()
    cordon(history, closed, node)
    assert check(history) == {}


def test_a_run_that_an_operator_gave_up_may_overlap_the_next():
    history = sound()
    give_up(history)
    assert check(history) == {}


@pytest.mark.parametrize(("since", "broken"), [(103.5, []), (105, ["disagrees", "retry-taken"])])
def test_a_job_may_fail_for_its_results_only_if_the_store_was_full_as_it_ended(since, broken):
    history = sound()
    named(history, "meek").update(state="failed", finished=104)
    named(history, "meek")["runs"][1].update(reason="results_not_stored")
    history["full_disks"] = [{"of": "the store", "from": since, "until": 106}]
    assert list(check(history)) == broken


def test_a_node_may_refuse_a_run_while_its_disk_is_full():
    history = sound()
    history["jobs"][0]["runs"][0].update(reason="refused")
    history["full_disks"] = [{"of": "n", "from": 0, "until": 1}]
    assert check(history) == {}


@pytest.mark.parametrize(
    ("seconds", "offset", "member", "passes"),
    [
        *((2.5, 3600, "b", True), (2.6, 3600, "b", False), (0.9, 3600, "b", False), (2.5, 3600, "a", False)),
        *((0, -3600, "b", True), (0.7, -0.3, "b", True), (0.6, -0.3, "b", False), (1.4, 0.3, "b", False)),
    ],
)
def test_accounting_may_be_off_by_no_more_than_a_jump_of_the_clusters_clock_explains(seconds, offset, member, passes):
    history = sound()
    skew(history, 0.002 * seconds, offset, member)
    assert passes == all("in b," not in found for found in check(history)["misaccounted"])


@pytest.mark.parametrize(
    ("reason", "seconds", "holds"),
    [
        *(("completed", seconds, holds) for seconds, holds in [(2.1, False), (2.2, True), (3, True), (3.1, False)]),
        *(("cancelled", seconds, holds) for seconds, holds in [(0, True), (8, True), (8.1, False)]),
    ],
)
def test_a_pod_is_accounted_as_closely_as_kubernetes_records_it(reason, seconds, holds):
    row = {"user": "u", "cluster": "kubernetes", "cpu_hours": seconds / 3600, "gpu_hours": 0, "memory_gib_hours": 0}
    history = sound() | {
        "submits": [submit("r", "u", [asked("pod")], ["1"])],
        "jobs": [job(1, "pod", "cancelled", ("kubernetes", "p", reason), finished=9)],
        "journals": {"kubernetes": [start("p", 1, 2.5, cpu=1000) | {"admitted": 1.9}, end("p", 1, 4.1, reason)]},
        "accounting": {"at the end": [row]},
    }
    assert (not list(RULES["misaccounted"](Facts(history)))) == holds


def test_a_member_waits_only_for_the_one_with_its_index():
    history = sound()
    follow_a_sweep(history, "succeeded")
    assert "started-early" not in check(history)


def test_a_gang_that_fails_as_it_is_being_preempted_keeps_its_retry():
    history = sound()
    for name, uid in (("gang-0", "x1"), ("gang-1", "y1")):
        named(history, name)["runs"][0]["reason"] = line(history, "end", uid)["reason"] = "failed"
    assert check(history) == {}
    history["victims"] = ["z1"]
    assert list(check(history)) == ["too-many-starts"]


def test_whole_files_and_a_borrower_that_ends_in_time_pass_and_are_counted():
    history = sound()
    pass_files(history)
    lend(history, 59)
    assert check(history) == {}
    counts = report.count(history)
    assert (counts["backfill"]["backfilled jobs"], counts["transfers"]["uploads and downloads"]) == (1, 3)


def test_histories_are_added_up_and_one_broken_rule_fails_them_all(tmp_path, capsys):
    spans = [("pause", 0.5, 11), ("delay", 1, 1.5), ("crash-after-start", 11, 13), ("pause", 14, 14.5)]
    faults = [{"kind": kind, "target": "a", "began": began, "healed": healed} for kind, began, healed in spans]
    files = [tmp_path / "broken.json", tmp_path / "sound.json"]
    for file, troubles in zip(files, (["a service died"], []), strict=True):
        file.write_text(json.dumps(sound() | {"faults": faults, "troubles": troubles}))
    assert main(files) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"in all 24", "during the faults 14", "with a fault in force 10", "most seconds run in part 1"} <= set(lines)
    assert lines[-2:] == [f"a rule is broken in {files[0]}", "FAILED"]


def test_a_saved_history_is_judged_with_only_the_standard_library(tmp_path):
    history, file = sound(), tmp_path / "history.json"
    statuses = []
    for troubles in ([], ["a service died"]):
        file.write_text(json.dumps(history | {"troubles": troubles}))
        command = [sys.executable, "-E", "-S", "-m", "tests.faults.checker", file]
        result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=60)
        statuses.append((result.returncode, result.stdout.splitlines()[-1]))
    assert statuses == [(0, b"every rule holds"), (1, b"FAILED")]
