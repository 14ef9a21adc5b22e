"""Jobs that differ only in name share one stored template, which never changes."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from berth_core.model import Template
from berth_ledger.db.database import Row, Transaction
from berth_runtime.turns import paced

_CACHE_BYTES = 16 * 2**20
_DIGESTS_PER_QUERY = 100


class StoredTemplate(NamedTuple):
    pod: bytes
    shape: bytes
    priority: int
    retries: int
    at_most_once: bool = False


class Encoded(NamedTuple):
    digests: list[bytes]  # One for each template.
    rows: dict[bytes, Row]  # By digest.
    seen: Mapping[bytes, int] = {}  # The ids that an earlier read found, by digest.


def encode(templates: Sequence[Template]) -> Encoded:
    """Do the part of storing that needs no transaction."""
    digests: dict[int, bytes] = {}  # By identity. Hashing a template costs as much as encoding it.
    rows: dict[bytes, Row] = {}
    for key, template in paced({id(template): template for template in templates}.items()):
        shape = template.shape.encode()
        digest = hashlib.sha256(b"%d %d %b %b" % (template.priority, template.retries, shape, template.pod)).digest()
        digests[key] = digest
        rows[digest] = digest, template.pod, shape, template.priority, template.retries, int(template.at_most_once)
    return Encoded([digests[id(template)] for template in templates], rows)


def look_up(transaction: Transaction, encoded: Encoded) -> Encoded:
    """Find the stored ones in a read, which spares the write a row for each."""
    return encoded._replace(seen=_known_ids(transaction, list(encoded.rows)))


def store(transaction: Transaction, encoded: Encoded) -> list[int]:
    """Return each template's id, adding those that are new."""
    digests, rows, ids = encoded.digests, encoded.rows, dict(encoded.seen)
    if ids and transaction.value("SELECT count(*) FROM templates WHERE id IN ?", list(ids.values())) < len(ids):
        ids = {}  # Retention has removed some since. No id is given out twice.
    ids |= _known_ids(transaction, [digest for digest in rows if digest not in ids])
    if new := [digest for digest in rows if digest not in ids]:
        ids.update(zip(new, transaction.take_numbers("template", len(new)), strict=True))
        columns = "id", "digest", "pod", "shape", "priority", "retries", "at_most_once"
        transaction.insert("templates", columns, [(ids[digest], *rows[digest]) for digest in new])
    return [ids[digest] for digest in digests]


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
