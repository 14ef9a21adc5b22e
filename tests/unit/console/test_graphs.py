import itertools
import random

from berth_console.graphs import MAX_EDGES, MAX_NODES, Node, lay_out
from berth_console.rendering import templates


def nodes(count):
    return [Node(str(n), f"step {n}") for n in range(count)]


def test_a_node_stands_to_the_right_of_all_that_it_follows():
    graph = lay_out(nodes(4), [("3", "1"), ("3", "2"), ("1", "0"), ("3", "0"), ("9", "0")])
    x = [box.x for box in graph.boxes]
    assert x[3] < x[1] == x[2] < x[0]
    assert graph.boxes[0].after == ["step 1", "step 3"]


def test_boxes_never_overlap_and_every_edge_is_drawn_even_in_rings():
    chance = random.Random(1)
    for count in range(2, 25):
        edges = {tuple(map(str, chance.sample(range(count), 2))) for _ in range(2 * count)}
        graph = lay_out(nodes(count), sorted(edges))
        assert len(graph.arrows) == len(edges)
        for a, b in itertools.combinations(graph.boxes, 2):
            assert abs(a.x - b.x) > graph.box_width or abs(a.y - b.y) > graph.box_height
        assert all(0 <= box.y <= graph.height - graph.box_height for box in graph.boxes)


def test_a_large_graph_is_cut_and_says_so_and_labels_stay_text():
    edges = [(str(a), str(b)) for a in range(30) for b in range(30, 60)]
    graph = lay_out([Node("x", "<b>"), *nodes(1000)], edges)
    assert (len(graph.boxes), len(graph.arrows)) == (MAX_NODES, MAX_EDGES)
    html = templates.get_template("graphs.html").module.draw(graph, "Steps")
    assert "leaves out 801 more" in html
    assert "leaves out 300 of the arrows" in html
    assert "<b>" not in html
