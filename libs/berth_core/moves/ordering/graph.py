"""The directed graph whose edges are moves: its components, their depths, and its NodeSets.

Numbers are kept in arrays. A search jumps about in them, and lists of boxed integers soon outgrow the CPU's cache.
"""

from array import array
from collections.abc import Iterable, Sequence

from berth_core.moves.model import InvalidMovesError, Move


def real_moves(moves: Iterable[Move]) -> list[Move]:
    """Drop the moves from a node to itself, and refuse a pod that is named twice."""
    given = list(moves)
    if len({move.pod for move in given}) < len(given):
        seen: dict[str, Move] = {}
        for move in given:
            if move.pod in seen:
                raise InvalidMovesError(f"one pod is in two moves, {seen[move.pod]} and {move}. Keep one of them.")
            seen[move.pod] = move
    return [move for move in given if move.source != move.target]


class MoveGraph:
    """Moves are known by their place in the input. Every move between components leads to a lower-numbered one."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self._nodes: dict[str, int] = {}
        nodes = self._nodes
        sources = array("i", [nodes.setdefault(move.source, len(nodes)) for move in moves])
        targets = array("i", [nodes.setdefault(move.target, len(nodes)) for move in moves])
        self._components, self.component_count = _find_components(len(nodes), sources, targets)
        # By move, the component that it leaves and the one that it enters.
        self.leaves = array("i", [self._components[node] for node in sources])
        self.enters = array("i", [self._components[node] for node in targets])
        # By component, its inner moves. Rings are in the order of their first moves.
        self.rings: dict[int, list[int]] = {}
        self.crossings: list[int] = []
        for move, (left, entered) in enumerate(zip(self.leaves, self.enters, strict=True)):
            if left == entered:
                self.rings.setdefault(left, []).append(move)
            else:
                self.crossings.append(move)

    def component_of(self, node: str) -> int | None:
        return self._components[self._nodes[node]] if node in self._nodes else None

    def depths(self) -> list[int]:
        """By component, its longest distance from one that no move enters."""
        depths = [0] * self.component_count
        leaves, enters = self.leaves, self.enters
        for move in sorted(self.crossings, key=leaves.__getitem__, reverse=True):
            depths[enters[move]] = max(depths[enters[move]], depths[leaves[move]] + 1)
        return depths

    def node_sets(self) -> list[int]:
        """By component, a number that it shares with those joined to it by moves in either direction."""
        parents = array("i", range(self.component_count))

        def root(component: int) -> int:
            while parents[component] != component:
                parents[component] = parents[parents[component]]
                component = parents[component]
            return component

        for move in self.crossings:
            one, other = root(self.leaves[move]), root(self.enters[move])
            parents[max(one, other)] = min(one, other)
        return [root(component) for component in range(self.component_count)]


def _find_components(node_count: int, sources: Sequence[int], targets: Sequence[int]) -> tuple[Sequence[int], int]:
    """Tarjan's search, with the path in a list so that a long chain cannot overflow the call stack."""
    # Each node's unexplored moves are a linked list in two arrays, which spares a container for every node.
    next_move = array("i", [-1]) * node_count
    move_after = array("i", [-1]) * len(sources)
    for move, source in enumerate(sources):
        move_after[move] = next_move[source]
        next_move[source] = move

    components = array("i", [-1]) * node_count
    found_at = array("i", [0]) * node_count
    reaches = array("i", [0]) * node_count
    unassigned: list[int] = []
    visits = count = 0
    for start in range(node_count):
        if found_at[start]:
            continue
        path = [start]
        while path:
            node = path[-1]
            if not found_at[node]:
                visits += 1
                found_at[node] = reaches[node] = visits
                unassigned.append(node)
            move = next_move[node]
            if move >= 0:
                target = targets[move]
                if not found_at[target]:
                    path.append(target)  # This move is looked at again on the way back.
                    continue
                if components[target] < 0 and reaches[target] < reaches[node]:
                    reaches[node] = reaches[target]
                next_move[node] = move_after[move]
                continue
            path.pop()
            if reaches[node] == found_at[node]:
                while components[node] < 0:
                    components[unassigned.pop()] = count
                count += 1
    return components, count
