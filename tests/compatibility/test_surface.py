"""Every command, flag, configuration key, Python name, plugin, metric and variable of a release is still there."""

import pytest

from tests.compatibility.builds import TODAY, Edit, planted
from tests.compatibility.comparing import surface_breaks

PARTS = ("commands", "configuration", "python", "plugins", "metrics", "variables")
# For each: the part of the surface, the edit, and what the comparison must say.
BREAKS = {
    "renamed-flag": ("commands", Edit("berth", '"--detach"', '"--background"'), "berth run --detach is gone"),
    "removed-short-flag": ("commands", Edit("berth", ', "-d"', ""), "berth run -d is gone"),
    "removed-choice": (
        "commands",
        Edit("berth", '"mermaid", "dot"', '"mermaid"'),
        "berth moves show --output no longer allows dot",
    ),
    "renamed-key": (
        "configuration",
        Edit("berth_runtime", r"\bmax_offers_to_reject\b", "max_rejections"),
        "config.clusters[](hosts).maxOffersToReject is gone",
    ),
    "newly-required-key": (
        "configuration",
        Edit("berth_runtime", 'purpose: str = ""', "purpose: str"),
        "config.pools[].purpose is now required",
    ),
    "narrower-range": (
        "configuration",
        Edit("berth_runtime", r"le=16\)", "le=8)"),
        "config.commitCandidateNodes has a tighter maximum",
    ),
    "renamed-argument": (
        "python",
        Edit("berth", r"\bfailed_only\b", "failed"),
        "berth.Client.retry(failed_only) is gone",
    ),
    "new-required-argument": (
        "python",
        Edit("berth", r"def explain\(self, ", "def explain(self, pool, "),
        "berth.Client.explain(pool) is now required",
    ),
    "moved-argument": (
        "python",
        Edit("berth", r"def get\(self, ", "def get(self, *, "),
        "berth.Client.get(job_id) no longer allows position 1",
    ),
    "changed-default": (
        "python",
        Edit("berth", "follow: bool = False", "follow: bool = True"),
        "berth.Client.logs(follow) has changed its default from False to True",
    ),
    "renamed-attribute": (
        "python",
        Edit("berth_core", r'^    plan: str = ""', '    preset: str = ""'),
        "berth.plugins.Rules.plan is gone",
    ),
    "renamed-plugin": ("plugins", Edit("berth_core", '"round-robin"', '"in-turn"'), "plugin round-robin is gone"),
    "renamed-metric": (
        "metrics",
        Edit("berth_runtime", "berth_queue_jobs", "berth_waiting_jobs"),
        "metric berth_queue_jobs is gone",
    ),
    "renamed-variable": ("variables", Edit("berth*", "BERTH_CA_FILE", "BERTH_CA"), "variable BERTH_CA_FILE is gone"),
}
ADDITIONS = (
    Edit("berth", '"--detach", ', '"--detach", "--background", '),
    Edit("berth", '"mermaid", "dot"', '"mermaid", "dot", "svg"'),
    Edit("berth", r"(def explain\(self, job_id: Id)", r"\1, verbose: bool = False"),
    Edit("berth_runtime", '(    purpose: str = "")', r'\1\n    contact: str = ""'),
    Edit("berth_runtime", r"le=16\)", "le=32)"),
)


@pytest.fixture(scope="module")
def surface_of(tmp_path_factory):
    return lambda build: build.probe(tmp_path_factory.mktemp("surface"), "surface")


@pytest.fixture(scope="module")
def released(surface_of, release):
    return surface_of(release)


@pytest.fixture(scope="module")
def today(surface_of):
    return surface_of(TODAY)


@pytest.fixture(scope="module")
def broken(surface_of, tmp_path_factory):
    return surface_of(planted(tmp_path_factory.mktemp("broken"), *(edit for _, edit, _ in BREAKS.values())))


@pytest.mark.parametrize("part", PARTS)
def test_all_that_was_released_is_still_there(released, today, part):
    assert surface_breaks(released[part], today[part]) == []


@pytest.mark.parametrize("name", BREAKS)
def test_a_planted_break_is_reported(released, broken, name):
    part, _, report = BREAKS[name]
    assert report in surface_breaks(released[part], broken[part])


def test_additions_are_no_break(today, surface_of, tmp_path):
    grown = surface_of(planted(tmp_path, *ADDITIONS))
    assert "berth run --background" in grown["commands"]
    assert "config.pools[].contact" in grown["configuration"]
    assert "berth.Client.explain(verbose)" in grown["python"]
    assert [line for part in PARTS for line in surface_breaks(today[part], grown[part])] == []
