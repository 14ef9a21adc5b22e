"""What one Pod needs of a cluster, and whether the fleet has it."""

from berth_core.error_text import describe, nearest
from berth_core.jobspec.fields import FieldError, Fields, child, did_you_mean
from berth_core.jobspec.known_fields import CONTAINER, SPEC, TRUE_BY_DEFAULT, Schema
from berth_core.model import Ability

_TYPE_NAMES = {list: "a list", dict: "a mapping", str: "text", bool: "true or false", int: "a whole number"}
# A field at the wrong indentation is as common as a misspelt one.
_HOMES = dict.fromkeys(SPEC.known, "directly under spec") | dict.fromkeys(CONTAINER.known, "in a container")
_HOMES |= dict.fromkeys(("labels", "annotations", "namespace"), "under metadata")
_HOMES |= dict.fromkeys(("requests", "limits"), "under a container's resources")
_HOMES |= dict.fromkeys(("cpu", "memory"), "under a container's resources.requests")
# A cluster accepts a newer field here, but only its scheduler, which Berth replaces, would act on it.
_PLACEMENT_RULES = ("spec.affinity.", "spec.tolerations[", "spec.topologySpreadConstraints[", "spec.workloadRef")


class Review:
    """Collects a Pod's needs and warnings, and refuses a need at the first field that raises it."""

    def __init__(self, abilities: frozenset[Ability], has_image: bool) -> None:
        self.has_image = has_image
        self.needs: set[Ability] = set()
        self.warnings: list[str] = []
        self._abilities = abilities

    def check_keys(self, fields: Fields, schema: Schema, path: str) -> None:
        """Account for every key that Berth will not read itself."""
        if schema.read.issuperset(fields):
            return
        for key, value in fields.items():
            if key in schema.read:
                continue
            kind = schema.passed_on.get(key)
            if kind is None:
                self._need_unknown_field(child(path, key), key, schema)
            elif value is not None and type(value) is not kind:
                raise FieldError(child(path, key), f"expected {_TYPE_NAMES[kind]}, not {describe(value)}")
            elif value or (value is not None and (kind is int or key in TRUE_BY_DEFAULT)):
                self.need_pod_features(child(path, key), "this field")

    def need_pod_features(self, path: str, subject: str) -> None:
        if not self.has_image:
            raise FieldError(
                path,
                f"a job with no image runs as a plain process, which cannot honour {subject}; "
                "remove it, or give the job an image",
            )
        if Ability.POD_FEATURES not in self._abilities:
            raise FieldError(path, f"no cluster here can honour {subject}; remove it, or add a Kubernetes cluster")
        self.needs.add(Ability.POD_FEATURES)

    def need_host_access(self, path: str, subject: str) -> None:
        if Ability.HOST_ACCESS not in self._abilities:
            raise FieldError(
                path,
                f"{subject} could let the job take over its node, and no cluster here allows that; "
                "remove it, or ask an operator to set allowHostAccess on a Kubernetes cluster",
            )
        self.needs.add(Ability.HOST_ACCESS)

    def need_files(self, path: str) -> None:
        if Ability.FILES not in self._abilities:
            raise FieldError(path, "no cluster here carries files; remove it, or add a cluster that is not simulated")
        self.needs.add(Ability.FILES)

    def need_interactive(self, path: str) -> None:
        if Ability.INTERACTIVE not in self._abilities:
            raise FieldError(
                path,
                "no cluster here runs interactive jobs: each is simulated, has allowExec turned off, "
                "or needs an upgrade; ask an operator",
            )
        self.needs.add(Ability.INTERACTIVE)

    def need_gpu_shares(self) -> None:
        """Such a job is not refused. It waits for a cluster that shares, as it would for one with GPUs."""
        if Ability.GPU_SHARES not in self._abilities:
            self.warnings.append("no cluster here shares GPUs, so a job with a part of one waits; see berth why")
        self.needs.add(Ability.GPU_SHARES)

    def need_runner(self, path: str) -> None:
        """Note that the Pod's first container, at `path`, needs something to run it."""
        need = Ability.CONTAINERS if self.has_image else Ability.PROCESSES
        if need not in self._abilities:
            problem = (
                "no cluster here runs containers; remove the image to run the command as a plain process, "
                "or add a cluster that does"
                if self.has_image
                else "it is missing, and no cluster here runs plain processes; give the job an image"
            )
            raise FieldError(f"{path}.image", problem)
        self.needs.add(need)

    def _need_unknown_field(self, path: str, key: str, schema: Schema) -> None:
        if not self.has_image or Ability.UNKNOWN_FIELDS not in self._abilities:
            raise unknown_field(path, key, schema)
        if Ability.UNKNOWN_FIELDS not in self.needs and (guess := nearest(key, schema.known)):
            self.warnings.append(f'{path}: Berth does not know this field, and passes it on; did you mean "{guess}"?')
        if path.startswith(_PLACEMENT_RULES):
            self.warnings.append(f"{path}: Berth picks the node without this field, which it does not know")
        self.needs.add(Ability.UNKNOWN_FIELDS)


def unknown_field(path: str, key: str, schema: Schema) -> FieldError:
    if key in _HOMES:
        return FieldError(path, f"this field belongs {_HOMES[key]}; move it there")
    return FieldError(path, f"unknown field; {did_you_mean(key, schema.known, 'remove it')}")
