"""What a plugin declares about itself, and what the pipeline does with that."""

import numpy as np
import pytest

from berth.plugins import Filter, RoomScore, Score
from berth_core.model import Fitness
from berth_core.placement.pipeline import Pipeline, Weighted, room_scores
from berth_core.plugins.registry import BUILTIN
from tests.support.core import make_shape


class Undeclared(Filter):
    def filter(self, shape, nodes):
        return ()


class Declared(Undeclared):
    ignores_amounts = True


class Derived(Declared):
    pass


@pytest.mark.parametrize(
    ("plugins", "groups"),
    [
        pytest.param([Declared], [[0, 1], [2]], id="once for jobs that differ only in amounts"),
        pytest.param([Declared, Undeclared], [[0], [1], [2]], id="for each job if one plugin has not said so"),
        pytest.param([Derived], [[0], [1], [2]], id="a subclass must say so again"),
    ],
)
def test_how_often_plugins_are_asked(plugins, groups):
    shapes = [make_shape(cpu=1), make_shape(cpu=2), make_shape(cpu=1, memory=1)]
    assert Pipeline(filters=[plugin({}) for plugin in plugins]).alike(shapes) == groups


def test_no_built_in_plugin_makes_a_batch_ask_for_each_amount():
    filters = [plugin({}) for plugin in BUILTIN.values() if issubclass(plugin, Filter)]
    scores = [Weighted(plugin({}), 1) for plugin in BUILTIN.values() if issubclass(plugin, Score)]
    assert Pipeline(filters=filters, scores=scores).alike([make_shape(cpu=1), make_shape(cpu=2)]) == [[0, 1]]


class Ten(RoomScore):
    def score_room(self, resources, requests, capacity, free):
        return np.full((requests.shape[1], free.shape[1]), 10.0)


class Replaceable(Ten):
    replaced_by_fitness = True


@pytest.mark.parametrize(
    ("plugin", "scores"),
    [
        pytest.param(Replaceable, [3 * 25, 3 * 10], id="takes the place and weight of a score that allows it"),
        pytest.param(Ten, [3 * 10 + 25, 3 * 10], id="is added to any other"),
    ],
)
def test_a_job_s_own_fitness(plugin, scores):
    requests, room, own = np.array([[1, 1]]), np.array([[4]]), {Fitness(resources=("cpu",)): [0]}
    assert room_scores([Weighted(plugin({}), 3)], ("cpu",), requests, room, room, own)[:, 0].tolist() == scores


def test_every_built_in_room_score_gives_way_to_a_job_s_own_fitness():
    assert {plugin.replaced_by_fitness for plugin in BUILTIN.values() if issubclass(plugin, RoomScore)} == {True}
