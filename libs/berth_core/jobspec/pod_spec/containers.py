"""Checks a Pod's containers."""

from berth_core.error_text import describe
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import FieldError, Fields, choice, entries, parsed, text, texts
from berth_core.jobspec.known_fields import CONTAINER, ENV
from berth_core.jobspec.pod_spec.ports import read_host_ports
from berth_core.jobspec.pod_spec.requests import is_sidecar
from berth_core.jobspec.pod_spec.resources import check_resources
from berth_core.model import HostPort
from berth_core.syntax.labels import check_dns_label


def read_containers(spec: Fields, review: Review) -> tuple[HostPort, ...]:
    """Check every container, and return the host ports that the Pod holds while it runs."""
    apps = entries(spec.get("containers"), "spec.containers")
    if not apps:
        raise FieldError("spec.containers", "a Pod needs a container; add one with a name, and an image or a command")
    if len(apps) > 1:
        review.need_pod_features(apps[1][0], "a second container")
    # A plain process has no network of its own, so every port that it listens on is its node's.
    on_host_network = not review.has_image or bool(spec.get("hostNetwork"))
    names: set[str] = set()
    held: set[HostPort] = set()
    for index, (path, container) in enumerate(apps + entries(spec.get("initContainers"), "spec.initContainers")):
        name = _check_container(container, path, review)
        if name in names:
            raise FieldError(f"{path}.name", f'two containers are called "{name}"; rename one')
        names.add(name)
        for at, port in read_host_ports(container.get("ports"), f"{path}.ports", on_host_network, review):
            if index < len(apps) or is_sidecar(container):
                if port in held:
                    raise FieldError(at, f"host port {port.port}/{port.protocol} is listed twice; remove one")
                held.add(port)
    return tuple(sorted(held, key=lambda port: (port.port, port.protocol, port.ip)))


def _check_container(container: Fields, path: str, review: Review) -> str:
    """Return the container's name."""
    review.check_keys(container, CONTAINER, path)
    if container.get("name") is None:
        raise FieldError(f"{path}.name", 'it is missing; give the container a name, such as "main"')
    name = parsed(container["name"], f"{path}.name", check_dns_label)
    image = text(container.get("image"), f"{path}.image")
    command = texts(container.get("command"), f"{path}.command")
    if review.has_image and not image:
        raise FieldError(f"{path}.image", "it is missing; when one container has an image, every container needs one")
    if image and image.split() != [image]:
        raise FieldError(f"{path}.image", f"{describe(image)} has white space in it; remove that")
    if not image and not (command and command[0]):
        raise FieldError(f"{path}.command", "there is nothing to run; give the job a command or an image")
    texts(container.get("args"), f"{path}.args")
    text(container.get("workingDir"), f"{path}.workingDir")
    choice(container.get("restartPolicy"), f"{path}.restartPolicy", ("Always", "OnFailure", "Never"), "Never")
    _check_env_form(container.get("env"), f"{path}.env")
    for at, variable in entries(container.get("env"), f"{path}.env"):
        _check_variable(variable, at, review)
    check_resources(container.get("resources"), f"{path}.resources", review)
    return name


def _check_env_form(env: object, path: str) -> None:
    """The usual errors would quote KEY=VALUE, and a value may be a secret."""
    if isinstance(env, str) or (isinstance(env, list) and any(isinstance(entry, str) for entry in env)):
        raise FieldError(path, "expected a list of mappings; write each variable as {name: KEY, value: VALUE}")


def _check_variable(variable: Fields, path: str, review: Review) -> None:
    review.check_keys(variable, ENV, path)
    name = text(variable.get("name"), f"{path}.name")
    if not name or "=" in name or not (name.isascii() and name.isprintable()):
        shown = describe(name.partition("=")[0] + "=..." if "=" in name else name)
        raise FieldError(f"{path}.name", f'{shown} is not a variable name; use printable ASCII other than "="')
    if not isinstance(variable.get("value"), str | None):  # The usual error would quote what may be a secret.
        raise FieldError(f"{path}.value", "expected text; put it in quotes")
    if text(variable.get("value"), f"{path}.value") and variable.get("valueFrom"):
        raise FieldError(path, "it has both value and valueFrom; remove one")
