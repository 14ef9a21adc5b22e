"""Today's commands print every field that a release's did, and a release's clients work with today's services."""

import json
from typing import NamedTuple

import pytest

from tests.compatibility.builds import ROOT, TODAY, Edit, planted
from tests.compatibility.comparing import field_breaks, value_breaks
from tests.compatibility.deployment import configure, running


class Session(NamedTuple):
    results: dict  # Of the Python program.
    answers: dict  # Of the commands.


@pytest.fixture(scope="module")
def use(tmp_path_factory):
    def use(*, clients, services):
        """The worker is of the clients' version, as on a host that has not been upgraded."""
        folder = tmp_path_factory.mktemp("mesh")
        configure(folder)
        with running(services, folder, worker_build=clients):
            return Session(clients.probe(folder, "client_program"), clients.probe(folder, "tour"))

    return use


@pytest.fixture(scope="module")
def released(use, release):
    return use(clients=release, services=release)


def test_every_released_command_that_prints_json_is_compared(release, released, tmp_path):
    flags = release.probe(tmp_path, "surface")["commands"]
    with_json = {flag["within"] for name, flag in flags.items() if name.endswith(" --output")}
    compared = {step.partition(" (")[0] for step, answer in released.answers.items() if answer.get("json")}
    assert with_json - compared == {"berth replay"}  # It starts a mesh of its own, in the next test.
    failed = {step: answer for step, answer in released.answers.items() if "error" in answer}
    assert {step: answer for step, answer in failed.items() if step.partition(" (")[0] in with_json} == {}
    assert [result for result in released.results.values() if not isinstance(result, dict)] == []


def test_replay_prints_every_released_field(release, tmp_path):
    (tmp_path / "jobs.csv").write_text("name,cpu_milli,memory_mib\nsmall,1000,64\n")
    command = ("berth", "replay", "--nodes", ROOT / "examples/nodes.csv", "--jobs", "jobs.csv", "-o", "json")
    before, now = ({"replay": json.loads(build.run(tmp_path, *command))} for build in (release, TODAY))
    assert field_breaks(before, now) == []


def test_todays_clients_give_every_released_field_and_result(use, released):
    today = use(clients=TODAY, services=TODAY)
    assert field_breaks(released.answers, today.answers) == []
    assert value_breaks(released.results, today.results) == []


def test_the_released_clients_and_worker_work_with_todays_services(use, release, released):
    mixed = use(clients=release, services=TODAY)
    assert field_breaks(released.answers, mixed.answers) == []
    assert value_breaks(released.results, mixed.results) == []


def test_a_call_that_the_server_has_lost_and_a_renamed_field_are_reported(release, released, tmp_path):
    edits = Edit("berth_api", "'DeleteLimit': ", "'RemoveLimit': "), Edit("berth", '"dry_run":', '"dryRun":')
    broken = planted(tmp_path / "source", *edits)
    configure(tmp_path)
    with running(broken, tmp_path):
        results, answers = release.probe(tmp_path, "client_program"), broken.probe(tmp_path, "tour")
    (lost_call,) = value_breaks(released.results, results)
    assert "UNIMPLEMENTED" in lost_call
    breaks = field_breaks(released.answers, answers)
    assert "berth cancel: json.dry_run is gone" in breaks
    assert any(line.startswith("berth quota delete fails") for line in breaks)
