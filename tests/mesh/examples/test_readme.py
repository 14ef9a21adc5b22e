"""Runs the README's commands and its Python as they are written, in a scratch environment."""

import re
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support.programs import run

ROOT = Path(__file__).resolve().parents[3]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def commands():
    return [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines() if line.strip()]


def console_files(package):
    files = (file for folder in ("templates", "static") for file in (package / folder).rglob("*.*"))
    return {file.relative_to(package): file.read_bytes() for file in files}


def check_the_installed_console(env):
    """pip has built a wheel and installed that."""
    installed = Path(run("python", "-Pc", "import berth_console as c; print(*c.__path__)", env=env).stdout.strip())
    assert "site-packages" in installed.parts
    assert console_files(installed) == console_files(ROOT / "services/berth_console") != {}
    link = re.search(r"http://\S+", run("berth", "console", "--no-open", env=env).stdout)[0]
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    page = fetch(link, timeout=30).read().decode()
    assert "· Berth</title>" in page
    for path in ["/static/console.css", *re.findall(r'"(/static/[^"]+)"', page)]:
        assert fetch(urllib.parse.urljoin(link, path), timeout=30).read() == (installed / path[1:]).read_bytes()


def test_the_make_targets_exist():
    targets = {line.split()[1] for line in commands() if line.startswith("make ")}
    assert (
        {"demo", "test-unit", "test"}
        <= targets
        <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    )


def test_the_commands_and_the_python_do_what_it_says(newcomer):
    printed = {}
    for line in commands():
        if line.startswith("make "):
            continue
        assert line.startswith(("pip install .", "berth ")), f"teach this test what the README's {line!r} needs"
        if line.startswith("berth down"):
            check_the_installed_console(newcomer)
            programs = [run("python", "-c", code, cwd=ROOT, env=newcomer).stdout for code in blocks("python")]
        promised = re.search(r"#.* exits (\d+)", line)
        done = run("sh", "-c", line, cwd=ROOT, env=newcomer, status=int(promised[1]) if promised else 0)
        printed[line.split()[1]] = done.stdout
    assert "Successfully installed berth-scheduler-" in printed["install"]
    assert printed["run"] == "hi\n"
    assert re.search(r"hello .*succeeded", printed["list"])
    assert programs == ["succeeded\n"]
    assert printed["down"] == "stopped\n"
