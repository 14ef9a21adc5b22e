"""Validates one call's update against each template that it meets, outside any write."""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from berth_api.v1.job_pb2 import JobUpdate
from berth_core.errors import InputError
from berth_core.jobspec.fields import FieldError
from berth_core.jobspec.pod import Fleet
from berth_core.jobspec.updates.revision import Revision, Update, revise
from berth_core.model import Ability, Template, decode_shape
from berth_ledger.db.database import JOBS_PER_PIECE, Transaction
from berth_ledger.jobs.updates import UncheckedError
from berth_runtime.config.schema import Config
from berth_runtime.turns import paced
from berth_submit.store import Store

T = TypeVar("T")

MAX_UPDATE_BYTES = 4096
_POD_PATH = re.compile(r'metadata\.annotations\["berth/(priority|pool)"\]|spec(?:\.containers\[0\])?\.resources\.(.*)')


class Reviser:
    def __init__(self, config: Config, store: Store, message: JobUpdate) -> None:
        if message.ByteSize() > MAX_UPDATE_BYTES:
            raise InputError(f"nothing was changed: the update takes over {MAX_UPDATE_BYTES:,} bytes. Shorten it.")
        self.revisions: dict[int, Revision] = {}
        self.warnings: dict[str, None] = {}
        self._store = store
        self._update = Update(
            message.priority if message.HasField("priority") else None,
            message.pool,
            dict(message.requests),
            dict(message.limits),
            message.time_limit_seconds if message.HasField("time_limit_seconds") else None,
        )
        host_rules = {pool.name: pool.host_rules for pool in config.pools}
        # An update adds no need for which a job would be refused.
        self._fleet = Fleet(
            config.pool_names, "", frozenset(Ability), config.presets(), host_rules, time_limits=config.time_limits
        )

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Repeat a transaction that uses `revisions` until they cover its jobs, which others may be changing."""
        while True:
            try:
                return await work()
            except UncheckedError as error:
                if len(self.revisions) > 3 * JOBS_PER_PIECE:
                    self.revisions.clear()
                self.revisions.update(await self._store.ledger.read(self._revise, error.template_ids))

    def _revise(self, transaction: Transaction, template_ids: set[int]) -> dict[int, Revision]:
        revisions = {}
        for template_id, stored in paced(self._store.templates.load(transaction, template_ids).items()):
            old = Template(
                stored.pod, decode_shape(stored.shape), stored.priority, stored.retries, bool(stored.at_most_once)
            )
            try:
                revisions[template_id] = revision = revise(old, self._update, self._fleet)
            except FieldError as error:
                found = _POD_PATH.fullmatch(error.path)
                path = found[1] or found[2] if found else error.path
                path = path.replace("spec.activeDeadlineSeconds", "time_limit_seconds")
                raise InputError(": ".join(filter(None, ("nothing was changed", path, error.problem)))) from None
            self.warnings |= dict.fromkeys(revision.warnings)
        return revisions
