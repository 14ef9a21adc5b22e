"""Plans as graphs: what they mark, and that names stay text."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

from berth import _move_plans
from berth.cli.moves.plan_graphs import as_dot, as_mermaid
from berth_api.v1 import moves_pb2 as pb

ODD = ['a"]; x -> y; //', "back\\N\\", "<b>&amp;#35;", "`*x*` %%{init}%% $$y$$ fa:fa-car | end"]


def plan_with(name):
    moves = [
        pb.PlannedMove(subject=name, source=name, target="b", batch=1, ring=1),
        pb.PlannedMove(subject="7", source="b", target=name, batch=1, ring=1),
        pb.PlannedMove(subject="8", source="c", target="b", batch=2),
    ]
    fixed = [pb.FixedWork(subject="9", node="c", reason=name)]
    return _move_plans.plan(pb.MovePlan(id="1", gain=name, moves=moves, fixed=fixed, fixed_count=1))


def test_both_graphs_mark_rings_and_batches_and_state_the_gain_and_what_is_fixed():
    for draw in (as_dot, as_mermaid):
        text = "\n".join(draw(plan_with("plain"))).replace("#58;", ":")
        assert text.count("subgraph") == text.count("batch 2") == 1
        assert text.count("batch 1, ring 1") == 2
        assert "Gain: plain" in text
        assert "Fixed: 9 on c (plain)" in text


def test_names_never_change_the_structure():
    for draw, quoted in ((as_dot, r'"(?:[^"\\\n]|\\.)*"'), (as_mermaid, r'"(?:[\w ,./()-]|#\d+;|<br>)*"')):
        plain, *odd = (re.sub(quoted, "", "\n".join(draw(plan_with(name)))) for name in ("plain", "a\nb", *ODD))
        assert set(odd) == {plain}


def test_names_read_back_as_they_were_written():
    for name in ODD:
        labels = re.findall(r'\["(.*)"\]', "\n".join(as_mermaid(plan_with(name))))
        assert name in [re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) for label in labels]
        if shutil.which("dot"):  # Graphviz is a second opinion, and nobody needs to install it.
            source = "\n".join(as_dot(plan_with(name)))
            svg = subprocess.run(["dot", "-Tsvg"], input=source, capture_output=True, text=True, check=True).stdout
            texts = [each.text for each in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]
            assert texts.count(name) == 2
