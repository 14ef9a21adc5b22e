"""Asking for a part of a GPU: in typed fields, in a Pod, and in an update."""

import json
import random
import re

import pytest

from berth_api.v1.job_pb2 import JobTemplate
from berth_core.jobspec.fields import FieldError
from berth_core.jobspec.pod import Fleet, read_pod
from berth_core.jobspec.presets import Preset, Presets
from berth_core.jobspec.updates.revision import Update, revise
from berth_core.model import GPU, GPU_SHARE, Ability
from berth_core.syntax.quantities import format_gpus, parse_gpus
from berth_submit.intake.typed_jobs import TypedReader, read_typed

FLEET = Fleet(["main"], "main", frozenset(Ability))


def typed(gpu=None, share=None, fleet=FLEET, **fields):
    requests, annotations = {GPU: gpu} if gpu else {}, {GPU_SHARE: share} if share else {}
    return read_typed(JobTemplate(command=["x"], requests=requests, annotations=annotations, **fields), fleet)


def gpus(template):
    """Return the shape's request, having checked that its needs and the stored Pod agree with it."""
    requests, pod = dict(template.shape.requests), json.loads(template.pod)
    assert (Ability.GPU_SHARES in template.shape.rules.needs) == (GPU_SHARE in requests)
    assert parse_gpus(pod["metadata"].get("annotations", {}).get(GPU_SHARE, "0")) == requests.get(GPU_SHARE, 0)
    assert GPU_SHARE not in requests or GPU not in json.dumps(pod)
    return {name: requests[name] for name in (GPU, GPU_SHARE) if name in requests}


def test_every_amount_reads_back_exactly_also_from_a_float():
    for thousandths in (*range(1001), 10_000):
        assert parse_gpus(format_gpus(thousandths)) == parse_gpus(thousandths / 1000) == thousandths


@pytest.mark.parametrize("way", ["gpu", "share"])
@pytest.mark.parametrize(
    ("written", "asked"), [("0.25", {GPU_SHARE: 250}), ("250m", {GPU_SHARE: 250}), ("1.0", {GPU: 1}), ("0", {})]
)
def test_a_request_and_the_annotation_mean_the_same(way, written, asked):
    assert gpus(typed(**{way: written}).template) == asked


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"gpu": "1.5"}, "write 1 or 2"),
        ({"gpu": "0.0004"}, "finer than a thousandth"),
        ({"gpu": "0.9999"}, "finer than a thousandth"),
        ({"gpu": "-0.5"}, "from 0.001 to 0.999"),
        ({"share": "nan"}, "from 0.001 to 0.999"),
        ({"share": "250"}, 'for 250 thousandths, write "0.25"'),
        ({"share": "0.5", "gpu": "1"}, "also requests nvidia.com/gpu"),
        ({"share": "0.5", "gpu": "0.25"}, "says otherwise"),
        ({"gpu": "0.5", "limits": {GPU: "1"}}, "differs from the request"),
        ({"limits": {GPU_SHARE: "250"}}, "keeps this name for itself"),
        ({"limits": {"berth/gpu-slot-0": "1"}}, "keeps this name for itself"),
    ],
)
def test_what_is_no_share_is_refused_with_a_remedy(fields, problem):
    with pytest.raises(FieldError, match=re.escape(problem)):
        typed(**fields)


def test_a_container_that_asks_for_a_fraction_is_told_the_annotation():
    container = {"name": "main", "command": ["x"], "resources": {"limits": {GPU: "250m"}}}
    with pytest.raises(FieldError, match=re.escape('set the annotation berth/gpu-share: "0.25"')):
        read_pod({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container]}}, FLEET)


def test_a_share_stands_in_for_a_default_gpu_but_not_for_a_plans():
    fleet = FLEET._replace(presets=Presets([Preset("big", {GPU: 2})], {GPU: 1, "cpu": 500}))
    template = typed("0.5", fleet=fleet).template
    assert (gpus(template), dict(template.shape.requests)["cpu"]) == ({GPU_SHARE: 500}, 500)
    with pytest.raises(FieldError, match='the plan "big" requests whole GPUs'):
        typed("0.5", fleet=fleet, plan="big")


def test_a_fleet_that_does_not_share_takes_the_job_with_a_warning():
    (warning,) = typed("0.5", fleet=FLEET._replace(abilities=frozenset([Ability.PROCESSES]))).warnings
    assert "no cluster here shares GPUs" in warning


def test_a_batch_is_read_as_its_jobs_would_be_alone():
    def outcome(read, *arguments):
        try:
            return read(*arguments)
        except FieldError as error:
            return str(error)

    chance, reader = random.Random(1), TypedReader(FLEET)
    for _ in range(300):
        requests = {"cpu": chance.choice("12"), GPU: chance.choice(["0", "0.25", "500m", "1", "2"])}
        annotations = chance.choice([{}, {}, {GPU_SHARE: "0.25"}, {GPU_SHARE: "1"}])
        template = JobTemplate(command=["x"], requests=requests, annotations=annotations)
        assert outcome(reader.read, template) == outcome(read_typed, template, FLEET)


def test_an_update_goes_between_shares_and_whole_gpus():
    template, before = typed("2").template, "2"
    for after, asked in [("0.25", {GPU_SHARE: 250}), ("0.5", {GPU_SHARE: 500}), ("1", {GPU: 1}), ("0", {})]:
        template, differences, _ = revise(template, Update(requests={GPU: after}), FLEET)
        assert differences == [(f"requests.{GPU}", before, after)]
        assert gpus(template) == gpus(revise(template, Update(requests={"cpu": "3"}), FLEET).template) == asked
        before = after
