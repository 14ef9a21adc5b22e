"""A pool's default and greatest time limit, on each way in."""

import json
import random

import pytest
from pydantic import ValidationError

from berth_api.v1.job_pb2 import GroupSpec, JobSpec, JobTemplate, Manifest
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_core.errors import InputError
from berth_core.jobspec.fields import FieldError
from berth_core.jobspec.pod import Fleet
from berth_core.jobspec.updates.revision import Update, revise
from berth_core.lifecycle.time_limits import TimeLimits
from berth_core.model import Ability
from berth_runtime.config.schema import Pool
from berth_submit.intake.validation import Intake

LIMITS = {"both": TimeLimits(60, 600), "capped": TimeLimits(greatest=100), "usual": TimeLimits(default=30)}
POOLS = ["free", *LIMITS]
FLEET = Fleet(POOLS, "", frozenset(Ability), time_limits=LIMITS)


def read(*jobs, documents=(), limits=LIMITS):
    manifests = [Manifest(content=json.dumps(each).encode(), filename="a.json") for each in documents]
    request = SubmitJobsRequest(jobs=jobs, manifests=manifests)
    return Intake(POOLS, "both", time_limits=limits).read(request, frozenset(Ability))


def typed(seconds=0, pool="", cpu="1", group=None):
    template = JobTemplate(command=["work"], requests={"cpu": cpu}, pool=pool, time_limit_seconds=seconds)
    return JobSpec(template=template, group=group)


def pod(seconds=0, **annotations):
    spec = {"containers": [{"name": "main", "command": ["work", "{N}"], "resources": {"requests": {"cpu": "1"}}}]}
    spec |= {"activeDeadlineSeconds": seconds} if seconds else {}
    metadata = {"annotations": {f"berth/{key.replace('_', '-')}": value for key, value in annotations.items()}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def batch_job(seconds=0, **spec):
    return {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": pod(seconds)["spec"]}, **spec}}


def limit_of(template):
    return json.loads(template.pod)["spec"].get("activeDeadlineSeconds", 0)


WAYS_IN = {
    "typed": lambda seconds: read(typed(seconds), typed(seconds, cpu="2")),
    "sweep": lambda seconds: read(typed(seconds, group=GroupSpec(completions=3))),
    "gang": lambda seconds: read(typed(seconds, group=GroupSpec(completions=3, gang=True))),
    "pod": lambda seconds: read(documents=[pod(seconds)]),
    "job": lambda seconds: read(documents=[batch_job(seconds, completions=2)]),
    "grid": lambda seconds: read(documents=[pod(seconds, grid="N=1,2")]),
    "interactive": lambda seconds: read(documents=[pod(seconds, interactive="true")]),
    "gang of pods": lambda seconds: read(documents=[pod(each, gang="g", gang_size="2") for each in (60, seconds)]),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_gets_the_default_keeps_its_own_limit_and_is_refused_over_the_greatest(way):
    def last_template(accepted):
        return accepted.members[0][-1][1] if accepted.members else accepted.templates[-1]

    given, stated = WAYS_IN[way](0), WAYS_IN[way](600)
    assert (limit_of(last_template(given)), limit_of(last_template(stated)), stated.warnings) == (60, 600, [])
    (told,) = given.warnings
    assert "no time limit gets 60 s; if it needs longer, set one, of up to 600 s" in told
    assert last_template(given) == last_template(WAYS_IN[way](60))
    with pytest.raises(InputError, match=r'pool "both", .* 601 s is over the greatest of 600 s; set a shorter'):
        WAYS_IN[way](601)


def test_each_job_gets_the_limit_of_its_own_pool():
    accepted = read(*(typed(pool=pool) for pool in POOLS), typed(10**6, "usual"))
    assert [limit_of(each) for each in accepted.templates] == [0, 60, 100, 30, 10**6]
    assert [each.shape.seconds for each in accepted.templates[:4]] == [0, 90, 130, 60]  # With the default grace.
    assert accepted.templates[0] == read(typed(pool="free"), limits={}).templates[0]


def test_a_groups_deadline_takes_the_place_of_the_default():
    groups = [typed(group=GroupSpec(completions=2, deadline_seconds=seconds)) for seconds in (0, 300, 9000)]
    jobs = [batch_job(activeDeadlineSeconds=seconds) for seconds in (300, 9000)]
    accepted = read(*groups, documents=[*jobs, batch_job(20, activeDeadlineSeconds=9000)])
    assert [limit_of(each) for each in accepted.templates] == [60, 300, 600, 300, 600, 20]
    assert "gets 600 s, which is the greatest allowed" in accepted.warnings[-1]


def test_an_update_of_the_pool_or_the_limit_meets_the_pools_limits():
    unlimited, long = read(typed(pool="free"), typed(500)).templates
    moved, removed = revise(unlimited, Update(pool="capped"), FLEET), revise(long, Update(time_limit_seconds=0), FLEET)
    assert (limit_of(moved.template), removed.template) == (100, read(typed(60)).templates[0])
    assert ("time_limit_seconds", "", "100") in moved.differences
    assert "gets 60 s" in removed.warnings[0]
    for update in (Update(pool="capped"), Update(time_limit_seconds=601)):
        with pytest.raises(FieldError, match="over the greatest"):
            revise(long, update, FLEET)
    assert limit_of(revise(long, Update(pool="capped", time_limit_seconds=90), FLEET).template) == 90


def test_other_updates_leave_the_limit_of_a_job_from_before_the_setting():
    for old in read(typed(), typed(9000), limits={}).templates:
        assert limit_of(revise(old, Update(priority=7, pool="both"), FLEET).template) == limit_of(old)


def test_no_accepted_limit_is_over_the_greatest_or_differs_from_the_one_stated():
    dice = random.Random(0)
    for _ in range(500):
        default, greatest, stated, deadline = (dice.choice([0, dice.randint(1, 9)]) for _ in range(4))
        limits = TimeLimits(min(default, greatest or default), greatest)
        if stated > greatest > 0:
            with pytest.raises(InputError):
                limits.for_job(stated, deadline)
            continue
        seconds = limits.for_job(stated, deadline)
        assert bool(seconds) == bool(stated or any(limits))
        assert seconds == (stated or seconds) <= (greatest or seconds)


def test_a_default_over_the_greatest_is_a_configuration_error():
    with pytest.raises(ValidationError, match="over the maxTimeLimitSeconds of 5; lower the first"):
        Pool(name="a", defaultTimeLimitSeconds=6, maxTimeLimitSeconds=5)
