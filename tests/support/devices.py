"""Judges work on one node's GPUs, device by device, with none of Berth's code."""


def accepts(devices, sizes):
    """Say whether each size in turn finds the fullest device that holds it. All amounts are free thousandths."""
    left = list(devices)
    for size in sizes:
        if not (enough := [free for free in left if free >= size]):
            return False
        left[left.index(min(enough))] -= size
    return True
