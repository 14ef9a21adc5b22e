"""The jobs of one batch: its gangs, what the ledger has of each, and how an agent is told of them."""

import random
from collections.abc import Collection, Mapping, Sequence

from berth_api.v1 import attempt_pb2
from berth_api.v1 import cluster_agent_pb2 as agent_pb
from berth_core.jobspec.grids.placeholders import fill
from berth_ledger import identity
from berth_ledger.db.database import Transaction
from berth_ledger.jobs import groups
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.templates import StoredTemplate, TemplateCache


class BatchJobs:
    def __init__(self, batch: attempt_pb2.AttemptBatch) -> None:
        self._batch = batch
        self.members = _members_by_gang(batch)
        self.gang_of = {member: gang_id for gang_id, members in self.members.items() for member in members}
        self.names: dict[int, str] = {}  # Of the jobs that are still queued.
        self.template_ids: dict[int, int] = {}
        self.earlier_runs: dict[int, int] = {}  # These two have only the jobs that have any.
        self._group_facts: dict[int, tuple[int, float]] = {}  # Its group's size and deadline.
        self._ledger_id = ""
        self._run_templates: dict[int, tuple[int, str, bytes | None]] = {}  # Its template, owner and own Pod.
        self._templates: dict[int, StoredTemplate] = {}
        self._completion_indexes: dict[int, int] = {}

    def read(self, transaction: Transaction, templates: TemplateCache, job_ids: list[int]) -> None:
        """Take from the ledger those of the jobs that are still queued."""
        self._ledger_id = identity.ledger_id(transaction)
        queued, self._templates = queries.queued_among(transaction, templates, self._batch.pool, *self.split(job_ids))
        self.names = dict(zip(queued.ids, queued.names, strict=True))
        self.template_ids = dict(zip(queued.ids, queued.template_ids, strict=True))
        if any(queued.earlier_runs):
            self.earlier_runs = {job: n for job, n in zip(queued.ids, queued.earlier_runs, strict=True) if n}
        if max(queued.completion_indexes, default=-1) >= 0:
            self._completion_indexes = dict(zip(queued.ids, queued.completion_indexes, strict=True))
        own_pods: dict[int, bytes] = {}  # Of the members of grids.
        if any(queued.group_ids):
            group_of = {job: of for job, of in zip(queued.ids, queued.group_ids, strict=True) if of}
            facts = groups.sizes_and_deadlines(transaction, set(group_of.values()))
            self._group_facts = {job: facts[of] for job, of in group_of.items()}
            for job, values in groups.grid_values(transaction, group_of).items():
                own_pods[job] = fill(self._templates[self.template_ids[job]].pod, values)
        kinds = zip(queued.template_ids, queued.owners, map(own_pods.get, queued.ids), strict=True)
        self._run_templates = dict(zip(queued.ids, kinds, strict=True))

    def split(self, job_ids: Collection[int]) -> tuple[list[int], list[int]]:
        """Return those of the jobs that are single, and the gangs of the rest."""
        if not (gang_of := self.gang_of):
            return list(job_ids), []
        gang_ids = dict.fromkeys(gang_of[job_id] for job_id in job_ids if job_id in gang_of)
        return [job_id for job_id in job_ids if job_id not in gang_of], list(gang_ids)

    def with_gangs(self, job_ids: set[int]) -> set[int]:
        return job_ids.union(*(self.members[gang_id] for gang_id in self.split(job_ids)[1]))

    def write_reserve(
        self, choice: int, nodes: Mapping[int, str], job_ids: Sequence[int], gang_ids: Sequence[int] = ()
    ) -> agent_pb.ReserveRequest:
        request = agent_pb.ReserveRequest(
            batch_id=self._batch.id,
            request_id=random.getrandbits(63),
            first_choice=choice == 0,
            pool=self._batch.pool,
            ledger_id=self._ledger_id,
            held=self._batch.held,
        )
        indexes: dict[tuple[int, str, bytes | None], int] = {}

        def write(message: agent_pb.ReserveRequest | agent_pb.GangRuns, ids: Sequence[int]) -> None:
            message.job_ids.extend(ids)
            message.job_names.extend([self.names[job_id] for job_id in ids])
            kinds = self._run_templates
            message.template_indexes.extend([indexes.setdefault(kinds[job_id], len(indexes)) for job_id in ids])
            message.nodes.extend([nodes[job_id] for job_id in ids])
            if self._completion_indexes:
                message.completion_indexes.extend([self._completion_indexes[job_id] for job_id in ids])
            if self.earlier_runs:
                message.run_numbers.extend([self.earlier_runs.get(job_id, 0) + 1 for job_id in ids])
            if self._group_facts and ids:
                sizes, deadlines = zip(*(self._group_facts.get(job_id, (0, 0.0)) for job_id in ids), strict=True)
                message.group_sizes.extend(sizes)
                if any(deadlines):
                    message.group_deadlines.extend(deadlines)

        write(request, job_ids)
        if gang_ids:
            place_of, members_ahead = {job_id: place for place, job_id in enumerate(nodes)}, 0
            for gang_id in gang_ids:
                members = self.members[gang_id]
                write(request.gangs.add(gang_id=gang_id, runs_ahead=place_of[members[0]] - members_ahead), members)
                members_ahead += len(members)
        for template_id, owner, own_pod in indexes:
            template = self._templates[template_id]
            request.templates.add(shape=template.shape, pod=own_pod or template.pod, user=owner)
        return request


def _members_by_gang(batch: attempt_pb2.AttemptBatch) -> dict[int, Sequence[int]]:
    if batch.HasField("gang"):
        return {batch.gang.id: batch.job_ids[:]}
    return {gang.id: range(gang.first_member, gang.first_member + gang.size) for gang in batch.gangs}
