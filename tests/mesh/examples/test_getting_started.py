"""Runs the getting-started page's commands in one shell, as its reader does."""

import re
from pathlib import Path

from tests.support.programs import run

ROOT = Path(__file__).resolve().parents[3]
PAGE = (ROOT / "docs/getting-started.md").read_text()
SEPARATOR = "-- next command --"
# The `newcomer` fixture makes this environment, with no downloads.
MAKING_THE_ENVIRONMENT = ["python3 -m venv ~/berth-env", ". ~/berth-env/bin/activate"]
# Where the page says to wait, or to repeat a command.
WAITS = {
    "berth hosts": '[ "$(berth hosts | grep -c idle)" = 2 ]',
    "berth logs 3 --tail 2": "berth logs 3 | grep '^round 2'",
    "berth logs 3 --run 2": "berth logs 3 --run 2 2>&1 | grep '^starting'",
}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def follow(commands, env):
    """Return what each command printed. The first that fails ends the shell, and any worker that it started."""
    script = ["set -e", "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"]
    for command in commands:
        if command in WAITS:
            script.append(f"until {WAITS[command]} >/dev/null; do kill -0 $one && kill -0 $two || exit; done")
        if "pi.py 600" in command:
            script.append(f"cat > pi.py <<'END'\n{blocks('python')[0]}END")
        script += [command, f"echo '{SEPARATOR}'"]
    output = run("bash", "-c", "\n".join(script), cwd=ROOT, env=env).stdout
    return dict(zip(commands, output.split(f"{SEPARATOR}\n")[:-1], strict=True))


def column(table, heading):
    headings, *rows = (line.split() for line in table.splitlines())
    return [row[headings.index(heading)] for row in rows]


def test_a_reader_gets_from_install_to_the_results_of_a_sweep_on_two_workers(newcomer, tmp_path):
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
    assert re.fullmatch(r"(round \d+: 3\.\d+\n){2}", printed["berth logs 3 --tail 2"])
    assert column(printed["berth top"], "NAME") == ["pi"]
    assert {"pi.py", "pi.txt"} < set(printed["berth exec 3 -- ls . out"].split())
    assert printed["berth download 3 --to ../first"].startswith("../first/out/pi.txt\n")
    assert int(re.match(r"starting after (\d+) rounds", printed["berth logs 3 --run 2"])[1]) >= 2
    assert re.search(r"Command: +python3 pi.py 600\n.*CPU-TIME", printed["berth get 3"], re.DOTALL)
    members = printed["berth list --group 4"]
    assert column(members, "STATE") == ["succeeded"] * 8
    assert set(column(members, "NODE")) == {"one", "two"}
    assert [round(float(each)) for each in printed["cat ../many/*/out/pi.txt"].split()] == [3] * 8
    assert printed["berth down"] == "stopped\n"
