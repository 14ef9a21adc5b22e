"""Which clusters count as far, which jobs ask them, and how those jobs leave their batch."""

import random
from types import SimpleNamespace

import pytest

from berth_api.v1 import attempt_pb2
from berth_api.v1.attempt_pb2 import AttemptBatch, Outcome, Setback
from berth_api.v1.decision_pb2 import COVERAGE_ALL, COVERAGE_SOME
from berth_core.model import HostConstraint, NodeTerm, PodTerm, Rules, Shape, Spread
from berth_core.queue.in_flight_window import BATCH_JOBS, Window
from berth_core.syntax.edge_labels import TARGET_LOCATION
from berth_core.syntax.selectors import parse_selector
from berth_runtime.config.schema import Config
from berth_sampler.cluster_selection import Chooser
from berth_sampler.detours import Detours
from berth_sampler.distance import Distance, far_among
from tests.unit.core.placement.test_cluster_load import agent, asks

SMALL, LARGE = Shape(asks(1)), Shape(asks(8))
OVERSEAS = Shape(asks(1), Rules(cluster_selector=parse_selector("site=far")))
BACK_OFF, LEFT_QUEUE = attempt_pb2.OUTCOME_KIND_BACK_OFF, attempt_pb2.OUTCOME_KIND_LEFT_QUEUE


def measured(*milliseconds):
    distance = Distance()
    for each in milliseconds:
        distance.note(each / 1000)
    return distance


def chooser(near_ms=1, near_pool="default", **config):
    """The near cluster has a node of 4 CPUs, and the far one a node of 16."""
    agents = {}
    for name, cpus, milliseconds, pool in (("near", 4, near_ms, near_pool), ("far", 16, 100, "default")):
        agents[name] = each = agent(name, [cpus], labels={"site": name})
        each.distance, each.room_counters = measured(*[milliseconds] * 5), {pool: 1}
    settings = Config.model_validate({"percentageOfClustersToSample": 100, **config})
    return Chooser(settings, SimpleNamespace(all=agents))


def batch_of(*units, wide=False):
    """A unit is a job's shape, or a list of the shapes of a gang's members."""
    batch, indexes = AttemptBatch(id=7, pool="default"), {}
    for unit in units:
        if is_gang := isinstance(unit, list):
            batch.gangs.add(id=1000 + len(batch.gangs), first_member=len(batch.job_ids), size=len(unit))
        for shape in unit if is_gang else [unit]:
            if (shape, is_gang) not in indexes:
                indexes[shape, is_gang] = len(batch.demands)
                batch.demands.add(shape=shape.encode(), wide=wide, gang=is_gang)
            batch.demands[indexes[shape, is_gang]].count += 1
            batch.demand_indexes.append(indexes[shape, is_gang])
            batch.job_ids.append(len(batch.job_ids))
    return batch


def divided(batch):
    started = []
    detours = Detours(lambda origin, detour, choice: started.append((detour, choice)))
    return detours, *detours.divide(batch, chooser().choose(batch)), started


@pytest.mark.parametrize(
    ("trips", "is_far"),
    [
        pytest.param([100] * 5, True, id="always slow"),
        pytest.param([100] * 4, False, id="too few to tell"),
        pytest.param([300, 2, 900, 80, 400, 150, 90, 700], False, id="busy"),
        pytest.param([20] * 8, False, id="in the same region"),
        pytest.param([2] + [100] * 8, True, id="moved away"),
        pytest.param([100] * 8 + [2], False, id="came back"),
    ],
)
def test_only_a_cluster_that_never_answers_quickly_is_far(trips, is_far):
    distances = {"nearest": measured(*[1] * 5), "other": measured(*trips)}
    assert far_among(distances, distances) == ({"other"} if is_far else set())


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("shape", "cluster"), [(SMALL, "near"), (LARGE, "far"), (OVERSEAS, "far")])
def test_a_far_cluster_is_asked_only_for_what_has_no_room_nearby(shape, cluster, wide):
    choice = chooser().choose(batch_of(shape, wide=wide))
    assert cluster in choice.asked
    assert choice.far == {cluster} - {"near"} == choice.asked.keys() - {"near"}


@pytest.mark.parametrize("fleet", [{"near_ms": 90}, {"near_pool": "other"}])
def test_no_cluster_is_far_in_a_pool_whose_clusters_are_all_distant(fleet):
    choice = chooser(**fleet).choose(batch_of(SMALL))
    assert (set(choice.asked), choice.far, choice.coverage) == ({"near", "far"}, set(), [COVERAGE_ALL])


@pytest.mark.parametrize(
    ("rules", "config"),
    [
        (Rules(preferred_nodes=(NodeTerm(weight=1),)), {}),
        (Rules(preferred_pods=(PodTerm("zone", weight=1),)), {}),
        (Rules(spread=(Spread("zone", 1, required=False),)), {}),
        (Rules(host_constraints=(HostConstraint("HostAttrValue", soft=True),)), {}),
        (Rules(labels=((TARGET_LOCATION, "1_1"),)), {}),
        (Rules(plan="small"), {}),
        (Rules(), {"clusterStrategy": "most-allocatable"}),
    ],
)
def test_a_stated_preference_counts_for_more_than_distance(rules, config):
    assert set(chooser(**config).choose(batch_of(Shape(asks(1), rules))).asked) == {"near", "far"}


def test_jobs_for_a_far_cluster_leave_their_batch_and_are_answered_for_under_its_id():
    detours, rest, choice, [(detour, far_choice)] = divided(batch_of(SMALL, OVERSEAS, SMALL))
    assert (rest.id, rest.job_ids, set(choice.asked)) == (7, [0, 2], {"near"})
    assert (detour.job_ids, set(far_choice.asked)) == ([1], {"far"})
    assert detour.id != 7
    outcome = Outcome(batch_id=detour.id, kind=BACK_OFF, job_ids=[1])
    assert detours.hear(outcome)
    assert (outcome.batch_id, outcome.job_ids) == (7, [1])


@pytest.mark.parametrize("held", [False, True])
def test_jobs_that_a_search_nearby_does_not_place_go_on_to_the_far_clusters_at_once(held):
    batch = batch_of(SMALL, SMALL, SMALL, wide=not held)
    batch.held = held
    detours, _, choice, started = divided(batch)
    assert (set(choice.asked), choice.coverage) == ({"near"}, [COVERAGE_SOME])
    assert detours.hear(Outcome(batch_id=7, kind=LEFT_QUEUE, job_ids=[0]))
    assert detours.hear(Outcome(batch_id=7, kind=BACK_OFF, job_ids=[1], setback=Setback(message="Commit is gone")))
    assert not detours.hear(Outcome(batch_id=7, kind=BACK_OFF, job_ids=[2]))
    [(detour, _)] = started
    again = chooser().choose(detour, tried_nearby=True)
    assert (detour.job_ids, set(again.asked), again.coverage) == ([2], {"near", "far"}, [COVERAGE_ALL])


@pytest.mark.parametrize("seed", range(30))
def test_every_job_of_a_search_is_answered_for_once_with_its_gang_and_after_far_clusters_were_asked(seed):
    dice = random.Random(seed)
    shapes = [SMALL, LARGE, OVERSEAS, Shape(asks(2)), Shape(asks(3))]
    units = [dice.choices(shapes, k=2) if dice.random() < 0.4 else dice.choice(shapes) for _ in range(6)]
    batch = batch_of(*units, wide=True)
    detours, rest, _, started = divided(batch)
    if rest.job_ids:
        assert not detours.hear(Outcome(batch_id=7, kind=BACK_OFF, job_ids=rest.job_ids))
    for detour, chosen in started:
        choice = chosen or chooser().choose(detour, tried_nearby=True)
        assert set(choice.asked["far"]) == set(detour.demand_indexes)
        assert sum(demand.count for demand in detour.demands) == len(detour.job_ids)
        assert all(gang.first_member + 1 in detour.job_ids for gang in detour.gangs)
    assert sorted(job_id for detour, _ in started for job_id in detour.job_ids) == batch.job_ids
    assert sum(len(detour.gangs) for detour, _ in started) == len(batch.gangs)


def test_jobs_that_wait_for_far_clusters_leave_the_window_to_others_up_to_a_limit():
    sizes = [Window().next_batch([], jobs, 1, rivals=False, far=jobs) for jobs in (3000, 6000, 9000)]
    assert sizes == [BATCH_JOBS, BATCH_JOBS, 0]
