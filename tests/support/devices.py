"""Builds work for shared GPUs, and judges it device by device with none of Berth's arithmetic."""

from collections import Counter

from berth_core.model import GPU, GPU_SHARE
from tests.support.core import make_node, make_shape


def accepts(devices, sizes):
    """Say whether each size in turn finds the fullest device that holds it. All amounts are free thousandths."""
    left = list(devices)
    for size in sizes:
        if not (enough := [free for free in left if free >= size]):
            return False
        left[left.index(min(enough))] -= size
    return True


def free_on_devices(cache, node, gpus, but=()):
    """Return what a cache's residents leave of each device. One that the node does not have is below 0."""
    taken = Counter()
    for key in cache.residents_on({node}).keys() - set(but):
        requests = dict(cache.shape_of(key).requests)
        taken.update({(key, number): 1000 for number in range(requests.get(GPU, 0))})
        if GPU_SHARE in requests:
            taken[cache.slot_of(key)] += requests[GPU_SHARE]
    return [1000 - amount for amount in taken.values()] + [1000] * (gpus - len(taken)) + [-1] * (len(taken) - gpus)


def gpu_shape(thousandths):
    whole, part = divmod(thousandths, 1000)
    return make_shape(**{GPU: whole, GPU_SHARE: part})


def gpu_node(name, gpus):
    return make_node(name, **{GPU: gpus})
