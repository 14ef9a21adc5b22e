import csv
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

MARKUP = '<img src=x onerror="alert(1)">&amp;'
INPUTS = ["--nodes", "nodes.csv", "--jobs", "jobs.csv"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def replay(tmp_path):
    (tmp_path / "nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu\na,4000,4096,2\n")
    (tmp_path / "jobs.csv").write_text("name,cpu_milli,memory_mib,num_gpu\nfirst,4000,1,1\nsecond,1000,1,3\n")

    def run(*options):
        command = [sys.executable, "-P", "-m", "berth", "replay", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_configurations_are_compared_in_every_output(replay, tmp_path):
    (tmp_path / MARKUP).write_text("samplingPlugins: {score: [ResourcesFit]}")
    outputs = ["--report", "report.html", "--placements", "placed.csv", "--state-dir", "state", "-o", "json"]
    done = replay(*INPUTS, "--config", "defaults", "--config", MARKUP, *outputs)
    assert done.returncode == 0, done.stderr
    names = ["defaults", MARKUP]
    results = [(each["config"], each["gpus_allocated"], each["gpus_stranded"]) for each in json.loads(done.stdout)]
    assert results == [(name, 1, 1) for name in names]
    assert list(csv.reader((tmp_path / "placed.csv").read_text().splitlines())) == [
        ["config", "job", "cluster", "node"],
        *([name, "first", "cluster-1", "a"] for name in names),
    ]
    settings = [(tmp_path / "state" / number / "replay-config.json").read_text() for number in "12"]
    assert ["ResourcesFit" in text for text in settings] == [False, True]
    page = Page(tmp_path / "report.html")
    assert {MARKUP, "Allocated GPUs", "Stranded GPUs", "50.00%"} <= set(page.texts)
    assert page.tags.count("polyline") == 4
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


def test_a_fleet_without_gpus_gets_a_plot_of_cpus_and_the_usual_json(replay, tmp_path):
    (tmp_path / f"{MARKUP}.csv").write_text("sn,cpu_milli,memory_mib\na,4000,4096\n")
    (tmp_path / "jobs.csv").write_text("name,cpu_milli,memory_mib\nonly,500,1\n")
    done = replay("--nodes", f"{MARKUP}.csv", "--jobs", "jobs.csv", "--report", "report.html", "-o", "json")
    assert done.returncode == 0, done.stderr
    assert list(json.loads(done.stdout)) == [
        "placed",
        "unplaced",
        "conflicts",
        "seconds",
        "gpus_allocated",
        "gpus_total",
    ]
    page = Page(tmp_path / "report.html")
    assert "Allocated CPUs" in page.texts
    assert "Stranded GPUs" not in page.texts
    assert "img" not in page.tags


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--report", "missing/report.html"], "does not exist"),
        (["--report", "jobs.csv"], "one of the replay's inputs"),
        (["--report", "x" * 300], "too long"),
        (["--report", "out", "--placements", "./out"], "a file of its own"),
        (["--config", "defaults", "--config", "missing.yaml", "--report", "out"], "missing.yaml"),
    ],
)
def test_mistakes_are_refused_before_the_run(replay, tmp_path, options, words):
    done = replay(*INPUTS, *options, "--state-dir", "state")
    assert done.returncode != 0
    assert done.stderr.startswith("error: ")
    assert words in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["jobs.csv", "nodes.csv"]
