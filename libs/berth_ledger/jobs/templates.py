"""Jobs that differ only in name share one stored template, which never changes."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from berth_core.model import Template
from berth_ledger.db.database import Transaction

_CACHE_BYTES = 16 * 2**20
_DIGESTS_PER_QUERY = 100


class StoredTemplate(NamedTuple):
    pod: bytes
    shape: bytes
    priority: int
    retries: int
    at_most_once: bool = False


def store(transaction: Transaction, templates: Sequence[Template]) -> list[int]:
    """Return each template's id, adding those that are new."""
    digests: dict[Template, bytes] = {}
    rows = {}
    for template in dict.fromkeys(templates):
        shape = template.shape.encode()
        digest = hashlib.sha256(b"%d %d %b %b" % (template.priority, template.retries, shape, template.pod)).digest()
        digests[template] = digest
        rows[digest] = digest, template.pod, shape, template.priority, template.retries, int(template.at_most_once)
    ids = _known_ids(transaction, list(rows))
    if new := [digest for digest in rows if digest not in ids]:
        ids.update(zip(new, transaction.take_numbers("template", len(new)), strict=True))
        columns = "id", "digest", "pod", "shape", "priority", "retries", "at_most_once"
        transaction.insert("templates", columns, [(ids[digest], *rows[digest]) for digest in new])
    return [ids[digests[template]] for template in templates]


def _known_ids(transaction: Transaction, digests: Sequence[bytes]) -> dict[bytes, int]:
    ids: dict[bytes, int] = {}
    for start in range(0, len(digests), _DIGESTS_PER_QUERY):
        some = digests[start : start + _DIGESTS_PER_QUERY]
        marks = ", ".join("?" * len(some))  # `IN ?` takes only numbers and text.
        ids.update(transaction.query(f"SELECT digest, id FROM templates WHERE digest IN ({marks})", *some))
    return ids


class TemplateCache:
    """Safe to share between the ledger's threads."""

    def __init__(self) -> None:
        self._known: dict[int, StoredTemplate] = {}
        self._bytes = 0

    def load(self, transaction: Transaction, ids: Iterable[int]) -> dict[int, StoredTemplate]:
        known = self._known
        wanted = set(ids)
        if missing := [template_id for template_id in wanted if template_id not in known]:
            for template_id, *row in transaction.query(
                "SELECT id, pod, shape, priority, retries, at_most_once = 1 FROM templates WHERE id IN ?", missing
            ):
                known[template_id] = template = StoredTemplate(*row)
                self._bytes += len(template.pod) + len(template.shape) + 300
            if self._bytes > _CACHE_BYTES:
                self._known, self._bytes = {}, 0
        return {template_id: known[template_id] for template_id in wanted}
