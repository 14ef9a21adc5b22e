"""Reads the resources and amounts of a share or a quota, as a person wrote them."""

from collections.abc import Mapping

from berth_core.error_text import describe, nearest
from berth_core.errors import InputError
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, PODS, WHOLE_GPU
from berth_core.queue.limits import COUNT, Limit, bounds_of
from berth_core.syntax.labels import check_label_key
from berth_core.syntax.quantities import is_bytes, parse_thousandths, to_amount

_NAMES = {name: name for name in (CPU, MEMORY, COUNT, GPU, "ephemeral-storage")} | {"gpu": GPU}
_NEAR_NAMES = {"mem": MEMORY, "ram": MEMORY, "jobs": COUNT, PODS: COUNT, "disk": "ephemeral-storage"}
_MAX_RESOURCES = 100


def read_resource(name: str) -> str:
    if name.lower() in _NAMES:
        return _NAMES[name.lower()]
    if name.startswith("berth/gpu"):
        raise InputError(f"{describe(name)} has no limit of its own; a part of a GPU counts as that part of gpu")
    if "/" in name or name.startswith("hugepages-"):
        return check_label_key(name)
    meant = _NEAR_NAMES.get(name.lower()) or nearest(name, _NAMES)
    advice = f'did you mean "{meant}"?' if meant else "use cpu, memory, gpu, count, or a name such as example.com/fpga"
    raise InputError(f"{describe(name)} is not a resource; {advice}")


def require_weights(share: Limit) -> None:
    if not all(bounds_of(share).values()):
        raise InputError('a share must be above 0. To keep a user out, use "berth quota set USER count=0".')


def read_amounts(quantities: Mapping[str, object]) -> dict[str, int]:
    if not 0 < len(quantities) <= _MAX_RESOURCES:
        raise InputError(f"give from 1 to {_MAX_RESOURCES} amounts, such as cpu=4 count=2")
    amounts = {}
    for name, quantity in quantities.items():
        resource = read_resource(name)
        if resource in amounts:
            raise InputError(f"{resource} is given twice; keep one")
        try:
            thousandths = parse_thousandths(resource, quantity)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if resource == GPU and (part := thousandths % WHOLE_GPU):
            amounts[GPU], amounts[GPU_SHARE] = thousandths // WHOLE_GPU, part
            continue
        if thousandths % 1000 and resource != CPU and not is_bytes(resource):
            raise InputError(f"{name}: {describe(quantity)} is a fraction; write a whole number")
        amounts[resource] = to_amount(resource, thousandths)
    return amounts
