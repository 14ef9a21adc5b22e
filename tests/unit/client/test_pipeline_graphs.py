"""Pipelines as text and as graphs, and the ids that `berth run` takes."""

import re

import pytest
import typer

from berth import _results
from berth.cli.jobs.graph import as_dot, as_mermaid, as_tree
from berth.cli.jobs.run import _ids
from berth_api.v1 import job_pb2, submit_pb2


def pipeline(awaited, name="step"):
    response = submit_pb2.GetJobGraphResponse()
    for job_id, jobs in awaited.items():
        job = response.jobs.add(id=str(job_id), name=name, state=job_pb2.JOB_STATE_QUEUED, waiting=bool(jobs))
        if jobs:
            job.dependencies.add(kind=job_pb2.DEPENDENCY_KIND_ANY, jobs=map(str, jobs))
    return _results.graph(response)


def test_each_job_is_drawn_once_beneath_the_last_stage_that_it_waits_for():
    rows = list(as_tree(pipeline({1: [2, 3], 2: [], 3: [2], 4: [2]})))
    assert [row[0] for row in rows] == ["2", "|- 3", "|  `- 1", "`- 4"]
    assert rows[2][2:] == ("queued,waiting", "after-any 2,3")


def test_a_long_chain_stays_on_the_screen():
    rows = list(as_tree(pipeline({link: [link - 1] if link else [] for link in range(500)})))
    assert len(rows) == 500
    assert max(len(row[0]) for row in rows) < 50


def test_names_never_change_the_structure():
    names = ("plain", "a\nb", 'a"]; x -> y; //', "back\\N\\", "`*x*` %%{init}%% <b> | end")
    for draw, quoted in ((as_dot, r'"(?:[^"\\\n]|\\.)*"'), (as_mermaid, r'"(?:[\w ,./()-]|#\d+;|<br>)*"')):
        plain, *odd = (re.sub(quoted, "", "\n".join(draw(pipeline({1: [], 2: [1]}, name)))) for name in names)
        assert set(odd) == {plain}
        assert re.search(r"j1 -+>.* ?j2", plain)


def test_ids_come_as_other_commands_print_them_and_none_may_be_empty():
    assert _ids(["1,2", "3\r\n4\n"], "--after") == ["1", "2", "3", "4"]
    for value in ("", "1,", "--"):
        with pytest.raises(typer.BadParameter):
            _ids([value], "--after")
