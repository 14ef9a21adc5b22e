"""Runs the getting-started page's commands in one shell, as its reader does."""

import re
from pathlib import Path

from tests.support.programs import run

ROOT = Path(__file__).resolve().parents[3]
PAGE = (ROOT / "docs/getting-started.md").read_text()
SEPARATOR = "-- next command --"
# The `newcomer` fixture makes this environment, with no downloads.
MAKING_THE_ENVIRONMENT = ["python3 -m venv ~/berth-env", ". ~/berth-env/bin/activate"]
UNTIL_BOTH_HAVE_JOINED = 'until [ "$(berth hosts | grep -c idle)" = 2 ]; do kill -0 $one && kill -0 $two || exit; done'


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def follow(commands, env):
    """Return what each command printed. The first that fails ends the shell, and any worker that it started."""
    script = ["set -e", "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"]
    for command in commands:
        if command == "berth hosts":  # The page says to repeat it.
            script.append(UNTIL_BOTH_HAVE_JOINED)
        script += [command, f"echo '{SEPARATOR}'"]
    output = run("bash", "-c", "\n".join(script), cwd=ROOT, env=env).stdout
    return dict(zip(commands, output.split(f"{SEPARATOR}\n")[:-1], strict=True))


def column(table, heading):
    headings, *rows = (line.split() for line in table.splitlines())
    return [row[headings.index(heading)] for row in rows]


def test_a_reader_gets_from_install_to_a_sweep_on_two_workers(newcomer, tmp_path):
    commands = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    assert commands[:2] == MAKING_THE_ENVIRONMENT
    printed = follow(commands[2:], newcomer | {"TMPDIR": str(tmp_path)})
    why, hosts, _ = blocks("text")

    assert printed["berth run -- echo hello"] == "hello\n"
    of_this_machine = r"\(most free: .*?\)|may use has \S+"
    assert re.sub(of_this_machine, "", printed["berth why 2"]) == re.sub(of_this_machine, "", why)
    assert column(printed["berth list"], "STATE") == ["succeeded", "cancelled"]
    for heading in ("NAME", "CPU", "STATUS"):
        assert column(printed["berth hosts"], heading) == column(hosts, heading)
    members = printed["berth list --group 3"]
    assert column(members, "STATE") == ["succeeded"] * 8
    assert set(column(members, "NODE")) == {"one", "two"}
    assert printed["berth logs 3"].splitlines() == [f"[{index}] {index * index}" for index in range(8)]
    assert printed["berth down"] == "stopped\n"
