"""Sets of ports as inclusive ranges. Every function returns them sorted, with no two that touch."""

from collections.abc import Iterable

PortRanges = tuple[tuple[int, int], ...]

MAX_PORT = 65535


def join_ranges(ranges: Iterable[tuple[int, int]]) -> PortRanges:
    joined: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return tuple(joined)


def count_ports(joined: PortRanges) -> int:
    return sum(last - first + 1 for first, last in joined)


def lowest_ports(joined: PortRanges, count: int) -> tuple[int, ...]:
    """Return the `count` lowest ports, or all if there are fewer."""
    ports: list[int] = []
    for first, last in joined:
        ports.extend(range(first, min(last + 1, first + count - len(ports))))
    return tuple(ports)


def split_ranges(ranges: PortRanges, port: int) -> tuple[PortRanges, PortRanges]:
    """Return the ports up to and including `port`, and those above it."""
    joined = join_ranges(ranges)
    return (
        tuple((first, min(last, port)) for first, last in joined if first <= port),
        tuple((max(first, port + 1), last) for first, last in joined if last > port),
    )
