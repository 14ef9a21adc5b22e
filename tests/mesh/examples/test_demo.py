import os
import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).resolve().parents[3] / "examples" / "demo.py"


def test_the_demo_runs_from_any_folder_and_cleans_up(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, DEMO], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^Hello from process \d+$", done.stdout, re.MULTILINE)
    assert "no room on 3 nodes" in done.stdout
    assert re.findall(r"train-5.*(queued|placed|running)", done.stdout) in (["queued", "placed"], ["queued", "running"])
    assert list(tmp_path.iterdir()) == []
