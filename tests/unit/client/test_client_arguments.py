"""What the client makes of values that are not text."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from berth import GroupSpec, InvalidRequestError, JobSpec, _move_plans, _requests


def sent(*jobs):
    return _requests.submit_jobs(jobs, None, _requests.Uploads()).jobs


def test_every_kind_of_number_and_path_becomes_text():
    words = ["fit", 3, 0.1, np.int64(4), np.float32(0.5), Decimal("1.10"), Path("a/b"), b"raw"]
    for command in (words, iter(words)):
        assert sent(JobSpec(command))[0].template.command == ["fit", "3", "0.1", "4", "0.5", "1.10", "a/b", "raw"]


def test_a_lone_toleration_is_not_taken_apart():
    assert sent(JobSpec(["x"], tolerations="gpu"))[0].template.tolerations == ["gpu"]


def test_zero_is_a_request_id_like_any_other():
    assert _requests.submit_jobs([JobSpec(["x"])], 0, _requests.Uploads()).request_id == "0"


def test_a_plan_takes_numbers_as_ids():
    request = _move_plans.join(3, [(12, "a", "b")], False, None, "")
    assert (request.id, request.moves[0].subject) == ("3", "12")


@pytest.mark.parametrize(
    ("job", "error", "words"),
    [
        (JobSpec(["x", None]), TypeError, "command[1]: expected text, a number or a path, not None"),
        (JobSpec(["x", ["y"]]), TypeError, "command[1]: expected text, a number or a path, not list"),
        (JobSpec(b"echo"), TypeError, "command is a list of words"),
        (JobSpec(env={"DEBUG": True}), TypeError, 'env["DEBUG"]: expected text, a number or a path, not bool'),
        (JobSpec(env=["A=1"]), TypeError, "env: expected a mapping, not list"),
        (JobSpec(limits="1Gi"), TypeError, "limits: expected a mapping"),
        (JobSpec(node_selector={"zone": "a"}), TypeError, "node_selector: expected text"),
        (JobSpec(time_limit_seconds="1h"), TypeError, "time_limit_seconds: expected a whole number, not str"),
        (JobSpec(movable="yes"), TypeError, "movable: expected True or False, not str"),
        (JobSpec(group=4), TypeError, "group: expected a GroupSpec, not int"),
        (JobSpec(group=GroupSpec(2.5)), TypeError, "group.completions: expected a whole number, not float"),
        (["echo"], TypeError, "the job: expected a JobSpec, not list"),
        (JobSpec(retries=-1), InvalidRequestError, "retries: it cannot be negative"),
        (JobSpec(priority=2**32), InvalidRequestError, "priority: it is too large"),
        (JobSpec(working_dir=Path("caf\udce9")), InvalidRequestError, r'working_dir: "caf\xe9" is not valid UTF-8'),
    ],
)
def test_any_other_value_is_refused_by_its_job_and_field(job, error, words):
    with pytest.raises(error) as caught:
        sent(JobSpec(["true"]), job)
    assert f"jobs[1], {words}" in str(caught.value)


def test_an_id_in_bytes_is_one_id():
    (request,) = _requests.cancel_jobs({"ids": b"12"}, "")
    assert request.filter.ids == ["12"]
