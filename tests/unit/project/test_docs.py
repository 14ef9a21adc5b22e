"""Holds the manual to the code: its links resolve, and it names every key, annotation, command and option."""

import os
import re
from pathlib import Path
from typing import get_args
from urllib.parse import unquote

import typer
from pydantic import BaseModel

from berth.cli.app import build_app
from berth_core.jobspec.annotations import ANNOTATIONS
from berth_runtime.config.schema import Config

ROOT = Path(__file__).resolve().parents[3]
README = ROOT / "README.md"
DOCS = [ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
WRITTEN = [page for page in DOCS if page.name != "api-reference.md"]


def example_pages():
    for folder, subfolders, files in os.walk(ROOT / "examples"):
        subfolders[:] = [name for name in subfolders if name != "node_modules" and not name.startswith(".")]
        yield from (Path(folder, name) for name in files if name.endswith(".md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them, with a number after a heading that is repeated."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if (n := slugs[:at].count(slug)) else slug for at, slug in enumerate(slugs)}


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def quoted(*pages):
    return "\n".join(code for page in pages for code in re.findall(r"`([^`]+)`", prose(page)))


def missing(names, text):
    assert names
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text))


def keys(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        annotation.model_rebuild()
        for field in annotation.model_fields.values():
            yield field.alias
            yield from keys(field.annotation)
    for argument in get_args(annotation):
        yield from keys(argument)


def commands(group):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield name, command
        if hasattr(command, "list_commands"):
            yield from commands(command)


def test_every_relative_link_and_anchor_resolves():
    found = {(page, *link) for page in (README, *DOCS, *example_pages()) for link in links(page)}
    known = {target: anchors(target) for _, target, anchor in found if anchor and target.is_file()}
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page, target, anchor in found
        if not target.exists() or (anchor and anchor not in known.get(target, ()))
    ]
    assert known
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(DOCS) - {target for target, _ in links(README)} == set()


def test_every_path_that_a_page_names_exists():
    paths = set(re.findall(r"(?<![\w./-])(?:libs|services|tests|tools|protos|docs)/[\w./-]*", quoted(README, *WRITTEN)))
    assert len(paths) > 20
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


def test_the_architecture_names_every_folder_of_the_core():
    folders = {f"{marker.parent.name}/" for marker in (ROOT / "libs/berth_core").glob("*/**/__init__.py")}
    assert missing(folders, quoted(ROOT / "docs/design/architecture.md")) == []


def test_every_configuration_key_is_described():
    assert missing(set(keys(Config)), quoted(*WRITTEN)) == []
    assert (
        missing(
            {field.alias for field in Config.model_fields.values()}, quoted(ROOT / "docs/reference/configuration.md")
        )
        == []
    )


def test_every_annotation_is_described():
    assert missing(ANNOTATIONS, quoted(ROOT / "docs/guide/jobs.md")) == []


def test_every_command_and_option_is_described():
    found = list(commands(typer.main.get_command(build_app())))
    options = {name for _, command in found for each in command.params for name in each.opts if name.startswith("--")}
    assert missing({name for name, _ in found}, quoted(ROOT / "docs/reference/cli.md")) == []
    assert missing(options - {"--output"}, quoted(*WRITTEN)) == []  # The manual writes it as -o.
