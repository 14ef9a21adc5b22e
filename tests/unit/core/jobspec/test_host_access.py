import pytest

from berth_core.jobspec.fields import FieldError
from berth_core.jobspec.pod import read_pod
from berth_core.model import Ability
from tests.support.pod_cases import CONFINED, EVERYTHING, TAKEOVERS, pod, secured

GUARDED = EVERYTHING._replace(abilities=EVERYTHING.abilities - {Ability.HOST_ACCESS})
HOST_PROCESS = (
    pod(securityContext={"windowsOptions": {"hostProcess": True}}),
    "spec.securityContext.windowsOptions.hostProcess",
)


@pytest.mark.parametrize(("document", "path"), [*TAKEOVERS, HOST_PROCESS])
def test_a_pod_that_could_take_over_its_node_needs_an_operators_consent(document, path):
    assert Ability.HOST_ACCESS in read_pod(document, EVERYTHING).template.shape.rules.needs
    with pytest.raises(FieldError, match="allowHostAccess") as refusal:
        read_pod(document, GUARDED)
    assert refusal.value.path == path


@pytest.mark.parametrize("document", CONFINED)
def test_a_confined_pod_needs_none(document):
    assert Ability.HOST_ACCESS not in read_pod(document, GUARDED).template.shape.rules.needs


@pytest.mark.parametrize(
    "document",
    [secured(capabilities=["SYS_ADMIN"]), secured(capabilities={"add": "ALL"}), pod(volumes=["hostPath"])],
)
def test_a_field_too_malformed_to_judge_is_refused(document):
    with pytest.raises(FieldError, match="expected a"):
        read_pod(document, GUARDED)
