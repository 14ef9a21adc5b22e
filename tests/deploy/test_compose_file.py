"""What can be checked of deploy/compose with no engine. `make test-deploy` runs it."""

import pytest
import typer.main

from berth.cli.app import build_app
from berth_runtime.config.loader import load_config
from tests.deploy.stack import COMPOSE, SERVERS, SERVICES

SCHEDULER = load_config(COMPOSE / "config/scheduler.yaml")
AGENT = load_config(COMPOSE / "config/agent.yaml")


def options_of(service):
    """Parse a service's command as `berth` would."""
    name, *arguments = SERVICES[service]["command"].split()
    return typer.main.get_command(build_app(name)).commands[name].make_context(name, arguments).params


def volumes_of(service):
    return dict(volume.split(":")[:2] for volume in SERVICES[service].get("volumes", ()))


@pytest.mark.parametrize("service", SERVERS)
def test_a_service_listens_where_the_others_look_for_it(service):
    options = options_of(service)
    listed = [SCHEDULER.agent_addresses[AGENT.clusters[0].name]]
    if service != "agent":
        listed = getattr(SCHEDULER.services, service)
    assert options["service"] == service
    assert listed == [options["listen"].replace("0.0.0.0", service)]
    assert options["health_listen"] == "0.0.0.0:7440"


@pytest.mark.parametrize("service", SERVERS)
def test_a_service_has_the_files_that_its_configuration_names(service):
    assert volumes_of(service)["./config"] == "/etc/berth"
    config = load_config(COMPOSE / "config" / str(options_of(service)["config"]).removeprefix("/etc/berth/"))
    folders = {str(file.parent) for file in (config.tls.ca, config.tls.cert, config.tls.key)}
    assert folders <= set(volumes_of(service).values())


def test_the_store_is_in_a_volume_that_outlasts_submit():
    (volume,) = (name for name, path in volumes_of("submit").items() if SCHEDULER.store.folder.is_relative_to(path))
    assert f"{volume}:/var/lib/berth" in SERVICES["submit"]["volumes"]  # Writable, and the image's user owns it.
    assert not volume.startswith((".", "/"))


def test_the_worker_dials_the_agent_and_shares_nothing_else():
    assert options_of("worker")["agent"] == AGENT.clusters[0].worker_listen.replace("0.0.0.0", "agent")
    others = SERVICES.keys() - {"worker"}
    assert {name for name in others if volumes_of(name).keys() & volumes_of("worker").keys()} == {"credentials"}
    assert {name for name in others if set(SERVICES[name]["networks"]) & set(SERVICES["worker"]["networks"])} == {
        "agent"
    }


def test_ports_are_published_on_loopback_alone():
    assert {port.split(":")[0] for each in SERVICES.values() for port in each.get("ports", ())} == {"127.0.0.1"}


@pytest.mark.parametrize("service", [*SERVERS, "worker", "migrate"])
def test_a_service_is_confined(service):
    settings = SERVICES[service]
    assert (settings["read_only"], settings["cap_drop"]) == (True, ["ALL"])
    assert not settings.keys() & {"user", "cap_add", "privileged"}
