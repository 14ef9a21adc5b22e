"""Merges kubeconfig files by kubectl's rules, which differ from those of the `kubernetes` package."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import yaml

from berth_core.errors import InputError

Entry = dict[str, Any]

_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_AUTH_PROVIDERS = ("oidc", "gcp")


class Context(NamedTuple):
    """Its entries have absolute paths, and no empty fields."""

    namespace: str
    cluster: Entry
    user: Entry
    user_folder: Path  # Of the file that defines the user.
    impersonation: tuple[tuple[str, str], ...]  # Headers.


def find_files(paths: str) -> list[Path]:
    """Return those entries of a list like KUBECONFIG that exist."""
    entries = [paths] if os.path.exists(paths) else paths.split(os.pathsep)
    if len(entries) == 1:  # In a list kubectl passes over an entry with a tilde, so a later file wins.
        entries = [os.path.expanduser(paths)]
    return [Path(os.path.abspath(entry)) for entry in entries if os.path.exists(entry)]


def read_context(paths: str, files: Sequence[Path], name: str | None) -> Context:
    """The first file that sets the current context, or has an entry of some name, wins."""
    entries: dict[str, dict[str, tuple[Entry, Path]]] = {"context": {}, "cluster": {}, "user": {}}
    for file in files:
        content = yaml.safe_load(file.read_bytes()) or {}
        name = name or content.get("current-context")
        for kind, known in entries.items():
            for entry in content.get(f"{kind}s") or ():
                known.setdefault(entry["name"], (entry, file.parent))

    if name is None or name not in entries["context"]:
        problem = f'has no context "{name}"' if name else "has no current context"
        names = ", ".join(map(str, entries["context"]))
        remedy = f"Set the cluster's context to one of: {names}" if names else "Add one"
        raise InputError(f"the kubeconfig {paths} {problem}. {remedy}.")
    context = entries["context"][name][0]["context"]

    def resolved(kind: str) -> tuple[Entry, Path]:
        entry, folder = entries[kind].get(context.get(kind)) or ({kind: {}}, files[0].parent)
        return _resolved(entry[kind] or {}, folder), folder

    (cluster, _), (user, user_folder) = resolved("cluster"), resolved("user")
    where = f'the context "{name}" of the kubeconfig {paths}'
    if "server" not in cluster:
        raise InputError(f"{where} has no server. Add one to its cluster.")
    if not cluster["server"].startswith(("https://", "http://")):
        raise InputError(f"{where} has a server that is not a URL. Begin it with https://.")
    impersonation = _impersonation(user, where)
    if cluster["server"].startswith("http://"):  # No credential is sent in the clear.
        user = {}
    if "auth-provider" in user and (provider := user["auth-provider"].get("name")) not in _AUTH_PROVIDERS:
        raise InputError(f'{where} has the auth-provider "{provider}", which Berth lacks. Use an exec plugin.')
    if "token" in user and os.path.isfile(user.get("tokenFile", "")):  # The file is the one that is kept fresh.
        del user["token"]
    return Context(context.get("namespace") or "", cluster, user, user_folder, impersonation)


def _resolved(entry: Entry, folder: Path) -> Entry:
    entry = {key: value for key, value in entry.items() if value}
    return entry | {key: str(folder / entry[key]) for key in _FILE_FIELDS if key in entry}


def _impersonation(user: Entry, where: str) -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-Uid", user["as-uid"])] if "as-uid" in user else []
    headers += [("Impersonate-Group", group) for group in user.get("as-groups", ())]
    for key, values in user.get("as-user-extra", {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    if "as" in user:
        headers.append(("Impersonate-User", user["as"]))
    elif headers:
        raise InputError(f'{where} has as-uid, as-groups or as-user-extra, but no "as". Name the user to impersonate.')
    if not all(isinstance(value, str) and value.isprintable() for _, value in headers):
        raise InputError(f"{where} impersonates with a value that is not one line of text. Quote or correct it.")
    return tuple(headers)
