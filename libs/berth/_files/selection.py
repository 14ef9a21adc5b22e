"""Chooses what an upload takes: what Git does not ignore, as amended by .berthignore."""

import functools
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from berth._files.ignore_files import IgnoreFile
from berth._sign_in import SIGN_INS
from berth_core.syntax.globs import Choice

_TAKE = Choice.TAKE  # A member is slow to look up.


class _Repository:
    def __init__(self, root: Path, prefix: bytes) -> None:
        self._root = root
        self._prefix = prefix
        self._is_real = os.path.lexists(root / ".git")

    def excludes(self) -> tuple[IgnoreFile, ...]:
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
        paths = [self._path("config", "--path", "core.excludesFile") or settings / "git/ignore"]
        if self._is_real:
            paths.insert(0, self._path("rev-parse", "--git-path", "info/exclude") or self._root / ".git/info/exclude")
        return tuple(file for path in paths for file in IgnoreFile.read(path, self._prefix))

    @functools.cached_property
    def tracked(self) -> frozenset[bytes]:
        """The files that were added although a rule matches them, and their folders, each with a "/" after it."""
        found = set()
        listed = self._git("ls-files", "-z", "--cached", "--ignored", "--exclude-standard") if self._is_real else b""
        for path in filter(None, listed.split(b"\0")):
            found.add(self._prefix + path)
            while path := path.rpartition(b"/")[0]:
                found.add(self._prefix + path + b"/")
        return frozenset(found)

    def _path(self, *arguments: str) -> Path | None:
        printed = self._git(*arguments).removesuffix(b"\n")
        return self._root / os.fsdecode(printed) if printed else None

    def _git(self, *arguments: str) -> bytes:
        """Return nothing where Git is missing, or will not read the repository."""
        command = ["git", "-c", "core.fsmonitor=", *arguments]
        # Within a hook, these would name the hook's repository.
        env = {key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_INDEX_FILE")}
        try:
            done = subprocess.run(command, cwd=self._root, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError:
            return b""
        return b"" if done.returncode else done.stdout


class _Rules(NamedTuple):
    """What holds within one folder. The nearest file comes first."""

    repository: _Repository
    git: tuple[IgnoreFile, ...]
    berth: tuple[IgnoreFile, ...] = ()
    ignored: bool = False  # Git ignores the folder, which is searched for exceptions.
    brought_back: bool = False  # Git ignores the folder, and .berthignore takes it.


class Selection:
    """A `choose` for `scan`. Its own paths start at the top of the repository, which may lie above the root."""

    def __init__(self, root: Path) -> None:
        self.left_out: list[bytes] = []
        self._top = next((each for each in (root, *root.parents) if os.path.lexists(each / ".git")), root)
        repository = _Repository(self._top, b"")
        rules, prefix = self._with_files(_Rules(repository, repository.excludes()), b""), b""
        for name in root.relative_to(self._top).parts:
            prefix += os.fsencode(name) + b"/"
            rules = self._with_files(rules, prefix)
        self._prefix = prefix
        self._rules = {b"": rules}

    def __call__(self, path: bytes, is_folder: bool) -> Choice:
        folder, _, name = path.rpartition(b"/")
        rules = self._rules[folder]
        if not (is_folder or rules.git or rules.berth or name == b".git"):
            return _TAKE
        whole = self._prefix + path
        stays = name == b".git" or (is_folder and holds_tokens(self._top / os.fsdecode(whole)))
        by_berth = True if stays else _verdict(rules.berth, whole, is_folder)
        by_git = not rules.brought_back and (rules.ignored or bool(_verdict(rules.git, whole, is_folder)))
        if by_berth is not None:
            choice = Choice.LEAVE if by_berth else Choice.TAKE
        elif not by_git or whole in rules.repository.tracked:
            choice = Choice.TAKE
        elif is_folder and (
            whole + b"/" in rules.repository.tracked or any(file.brings_back_within(whole) for file in rules.berth)
        ):
            choice = Choice.LOOK_INSIDE
        else:
            choice = Choice.LEAVE
        if choice is Choice.LEAVE:
            self.left_out.append(path)
        elif is_folder:
            brought_back = rules.brought_back or (by_git and by_berth is False)
            rules = rules._replace(ignored=choice is Choice.LOOK_INSIDE, brought_back=brought_back)
            self._rules[path] = self._within(rules, whole + b"/")
        return choice

    def _within(self, rules: _Rules, prefix: bytes) -> _Rules:
        folder = self._top / os.fsdecode(prefix)
        if not rules.ignored and os.path.lexists(folder / ".git"):  # Such as a submodule, which has its own rules.
            repository = _Repository(folder, prefix)
            rules = _Rules(repository, repository.excludes(), rules.berth)
        return self._with_files(rules, prefix)

    def _with_files(self, rules: _Rules, prefix: bytes) -> _Rules:
        folder = self._top / os.fsdecode(prefix)
        return rules._replace(
            git=IgnoreFile.read(folder / ".gitignore", prefix) + rules.git,
            berth=IgnoreFile.read(folder / ".berthignore", prefix) + rules.berth,
        )


def holds_tokens(folder: Path) -> bool:
    """A state folder's would make an administrator of whoever can read a node, and a sign-in's would make them you."""
    if folder.parts[-2:] == SIGN_INS:
        return True
    return os.path.lexists(f"{folder}/service-token") and os.path.lexists(f"{folder}/token")


def _verdict(files: Sequence[IgnoreFile], path: bytes, is_folder: bool) -> bool | None:
    for file in files:
        if (ignores := file.ignores(path, is_folder)) is not None:
            return ignores
    return None
