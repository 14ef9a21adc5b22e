"""Each rule of the chaos checker can fail, and what is allowed passes."""

import json
import subprocess
import sys

import pytest

from tests.faults import checker
from tests.faults.checker import RULES, check


def start(uid, job, time, cpu=2):
    return {"event": "start", "uid": uid, "job": job, "node": "n", "requests": {"cpu": cpu}, "time": time}


def end(uid, job, time, reason):
    return {"event": "end", "uid": uid, "job": job, "node": "n", "reason": reason, "time": time}


def job(number, name, state, *runs, group=""):
    runs = [{"cluster": cluster, "node": "n", "uid": uid, "reason": reason} for cluster, uid, reason in runs]
    return {"id": str(number), "name": name, "state": state, "group": group, "runs": runs}


def asked(name, retries=0, members=0):
    return {"name": name, "retries": retries, "members": members}


def sound():
    """A retry in another cluster, a cancel, and a group. Node n of "a" is exactly full from time 1 to 2."""
    return {
        "submits": [
            {"request": "r1", "jobs": [asked("flop", retries=1), asked("stop")], "answers": [["1", "2"], ["1", "2"]]},
            {"request": "r2", "jobs": [asked("sweep", members=1)], "answers": [["3"]]},
        ],
        "cancels": ["2"],
        "reads": [{"id": "2", "state": "cancelled", "time": 4}],
        "jobs": [
            job(1, "flop", "failed", ("a", "u0", "reservation_lost"), ("a", "u1", "failed"), ("b", "u2", "failed")),
            job(2, "stop", "cancelled", ("a", "u3", "cancelled")),
            job(3, "sweep", "succeeded"),
            job(4, "sweep-0", "succeeded", ("a", "u4", "completed"), group="3"),
        ],
        "journals": {
            "a": [
                *(start("u1", 1, 0), start("u3", 2, 1), end("u1", 1, 2, "failed"), start("u4", 4, 2)),
                *(end("u3", 2, 3, "cancelled"), end("u4", 4, 5, "completed")),
            ],
            "b": [start("u2", 1, 2), end("u2", 1, 3, "failed")],
        },
        "nodes": {"a": {"n": {"cpu": 4}}, "b": {"n": {"cpu": 4}}},
        "clusters": [{"name": name, "ready": True, "runs": 0, "reserved": 0, "used": {"cpu": 0}} for name in "ab"],
        "troubles": [],
    }


def unanswered(history, *names):
    history["submits"].append({"request": "r3", "jobs": list(map(asked, names)), "answers": []})


def store(history, name):
    history["jobs"].append(job(9, name, "cancelled"))
    history["cancels"].append("9")


def cancel_the_group_early(history):
    history["reads"].append({"id": "3", "state": "cancelled", "time": 4})


FLAWS = [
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
    ("left-over", "1 reservations", lambda h: h["clusters"][0].update(reserved=1)),
    ("left-over", "1 runs", lambda h: h["clusters"][0].update(runs=1)),
    ("left-over", "'cpu': 2", lambda h: h["clusters"][0].update(used={"cpu": 2})),
    ("left-over", "does not say", lambda h: h["clusters"][0].update(ready=False)),
    ("left-over", "never ended", lambda h: h["journals"]["b"].pop()),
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


def test_a_request_with_no_answer_may_or_may_not_have_been_stored():
    history = sound()
    unanswered(history, "maybe")
    assert check(history) == {}
    store(history, "maybe")
    assert check(history) == {}


def test_a_saved_history_is_judged_with_only_the_standard_library(tmp_path):
    history, file = sound(), tmp_path / "history.json"
    statuses = []
    for troubles in ([], ["a service died"]):
        file.write_text(json.dumps(history | {"troubles": troubles}))
        result = subprocess.run([sys.executable, "-I", "-S", checker.__file__, file], capture_output=True, timeout=60)
        statuses.append((result.returncode, result.stdout.splitlines()[-1]))
    assert statuses == [(0, b"every rule holds"), (1, b"FAILED")]
