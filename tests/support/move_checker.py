"""Judges an order of moves by the validity rules, with none of Berth's code."""

from collections import Counter, defaultdict


def components(moves):
    """Map each node to a node that stands for its strongly connected component, by Kosaraju's two passes."""
    forward, backward = defaultdict(list), defaultdict(list)
    for move in moves:
        forward[move.source].append(move.target)
        backward[move.target].append(move.source)
    finished, seen = [], set()
    pending = [(node, False) for node in forward]
    while pending:
        node, explored = pending.pop()
        if explored:
            finished.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((target, False) for target in forward.get(node, ()))]
    leader = {}
    for first in reversed(finished):
        reached = [first]
        while reached:
            if (node := reached.pop()) not in leader:
                leader[node] = first
                reached += backward.get(node, ())
    return leader


def within(moves, limit, budgets):
    used = Counter(move.workload for move in moves)
    return (limit is None or len(moves) <= limit) and all(n <= budgets.get(name, n) for name, n in used.items())


def broken_rule(moves, batches, accepts):
    """Return the letter of a rule that the batches break, or None."""
    moves = [move for move in moves if move.source != move.target]
    if Counter(moves) != Counter(move for batch in batches for move in batch):
        return "a"
    leader = components(moves)
    when = {move.pod: number for number, batch in enumerate(batches) for move in batch}
    inside, last_out = {}, defaultdict(int)
    for move in moves:
        source = leader[move.source]
        if source != leader[move.target]:
            last_out[source] = max(last_out[source], when[move.pod])
        elif inside.setdefault(source, when[move.pod]) != when[move.pod]:
            return "b"
    for move in moves:
        target = leader[move.target]
        if target != leader[move.source] and when[move.pod] < max(last_out[target], inside.get(target, 0)):
            return "c"
    if any(number < last_out[component] for component, number in inside.items()):
        return "d"
    return None if all(batch and accepts(batch) for batch in batches) else "e"
