"""Reading the metrics of a mesh: straight from a service, or through a real Prometheus."""

import contextlib
import json
import os
import urllib.parse
import urllib.request

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.kubernetes.programs import PROJECT, CannotRunError, find, spawn
from tests.support.ports import free_address

SHIPPED = PROJECT / "deploy" / "prometheus"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    try:
        return find(name)
    except CannotRunError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def metrics_address(mesh, service):
    return json.loads((mesh.state_dir / "metrics" / f"{service}.json").read_text())[0]["targets"][0]


def page(address):
    with _DIRECT.open(f"http://{address}/metrics", timeout=30) as response:
        return response.read().decode()


def scrape(address):
    """Return the values by a tuple of the name and the labels' values, in the order of the labels' names."""
    samples = (sample for family in text_string_to_metric_families(page(address)) for sample in family.samples)
    return {(each.name, *(each.labels[key] for key in sorted(each.labels))): each.value for each in samples}


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with _DIRECT.open(url, timeout=30) as response:
            return json.load(response)["data"]

    def query(self, expression, by):
        """Return the values by one label."""
        return {each["metric"][by]: float(each["value"][1]) for each in self.get("query", query=expression)["result"]}


@contextlib.contextmanager
def prometheus_for(mesh):
    """Run the shipped configuration, quickened, with the mesh's targets in place of its own."""
    program("prometheus")
    targets = mesh.state_dir / "metrics"
    config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(SHIPPED / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    del job["static_configs"]
    job["file_sd_configs"] = [{"files": [f"{targets}/*.json"]}]
    (mesh.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = free_address()
    with spawn(mesh.folder, "prometheus", f"--web.listen-address={address}") as process:
        try:
            yield Prometheus(address)
        finally:
            process.kill()
