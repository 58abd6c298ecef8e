"""Graphs of any shape are drawn with nothing over anything else."""

import random
import re
from itertools import combinations, pairwise

import pytest

from clearspan.render.html.graph import GraphEdge, GraphNode, draw_graph
from clearspan.render.html.svg_text import text_width

LONG = "recommendation_candidate_ranker_multilang_v{:02}"


def random_graph(seed):
    """Up to 20 nodes in any order. Odd seeds have cycles, self-edges and repeated edges."""
    rng = random.Random(seed)
    count = rng.randint(1, 20)
    nodes = [
        GraphNode(
            str(n),
            rng.choice([LONG, "m{}", "x" * 43 + "{:02}"]).format(n),
            ["p50 12 ms, queue 3.0 ms"] * rng.randint(0, 3),
            tag=rng.choice(["", "bottleneck"]),
        )
        for n in range(count)
    ]
    pairs = [(rng.randrange(count), rng.randrange(count)) for _ in range(rng.randint(0, 2 * count))]
    if seed % 2 == 0:
        pairs = [sorted(pair) for pair in pairs if pair[0] != pair[1]]
    labels = ["IDS [1,8]", "A_TENSOR_WITH_A_VERY_LONG_NAME [1,3,224,224]"]
    edges = [GraphEdge(str(a), str(b), rng.choices(labels, k=rng.randint(0, 6))) for a, b in pairs]
    rng.shuffle(nodes)
    return nodes, edges


def chain(count):
    nodes = [GraphNode(str(n), f"step_{n}", ["12 ms"]) for n in range(count)]
    return nodes, [GraphEdge(str(n), str(n + 1), ["IDS [1,8]"]) for n in range(count - 1)]


def parts(drawing, kind):
    return [part for part in drawing.iter() if kind in part.get("class", "").split()]


def box_of(node):
    x, y, width, height = (
        float(node.find("rect").get(key)) for key in ("x", "y", "width", "height")
    )
    return x, y, x + width, y + height


def labels_of(edge):
    for text in edge.iter("text"):
        width = text_width(text.text, 11.5, monospace=True)
        left = float(text.get("x")) - (width / 2 if edge.get("text-anchor") == "middle" else 0)
        yield left, float(text.get("y")) - 10, left + width, float(text.get("y")) + 2


def points_in(text):
    return [tuple(map(float, pair)) for pair in re.findall(r"([-\d.]+),([-\d.]+)", text)]


def points_along(edge):
    points = points_in(edge.find("path").get("d"))
    for start in range(0, len(points) - 1, 3):
        for t in (0.1, 0.3, 0.5, 0.7, 0.9):
            curve = points[start : start + 4]
            while len(curve) > 1:
                curve = [(a + t * (c - a), b + t * (d - b)) for (a, b), (c, d) in pairwise(curve)]
            yield curve[0]


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def touches(point, box):
    return overlap((point[0] - 0.3, point[1] - 0.3, point[0] + 0.3, point[1] + 0.3), box)


@pytest.mark.parametrize("seed", range(40))
def test_nothing_covers_a_box_or_a_label(seed):
    drawing = draw_graph(*random_graph(seed), "a graph").find("svg")

    edges = parts(drawing, "edge")
    areas = [*map(box_of, parts(drawing, "node")), *(a for e in edges for a in labels_of(e))]
    assert not [pair for pair in combinations(areas, 2) if overlap(*pair)]
    for x, y in (point for edge in edges for point in points_along(edge)):
        assert not [a for a in areas if a[0] < x < a[2] and a[1] < y < a[3]]
    width, height = float(drawing.get("width")), float(drawing.get("height"))
    assert all(min(area) >= 0 and area[2] <= width and area[3] <= height for area in areas)


@pytest.mark.parametrize("seed", range(40))
def test_each_arrow_joins_its_own_boxes_and_each_name_is_whole(seed):
    nodes, edges = random_graph(seed)

    drawing = draw_graph(nodes, edges, "a graph")

    by_name = {
        "".join(line.text for line in parts(node, "node-name")): box_of(node)
        for node in parts(drawing, "node")
    }
    boxes = {node.key: by_name[node.name] for node in nodes}
    for edge, drawn in zip(edges, parts(drawing, "edge"), strict=True):
        assert touches(points_in(drawn.find("path").get("d"))[0], boxes[edge.source])
        assert touches(points_in(drawn.find("polygon").get("points"))[0], boxes[edge.target])


def test_a_short_chain_is_one_row_and_a_long_one_fits_a_phone():
    short, long = (draw_graph(*chain(count), "a chain").find("svg") for count in (4, 20))

    assert int(short.get("height")) < 80
    assert int(long.get("width")) < 340


def test_an_edge_to_an_unknown_node_is_left_out():
    drawing = draw_graph([GraphNode("a", "a", href="/models/a")], [GraphEdge("a", "b")], "a graph")

    assert parts(drawing, "edge") == []
    assert [link.get("href") for link in drawing.iter("a")] == ["/models/a"]
    assert len(draw_graph([], [], "nothing")) == 0
