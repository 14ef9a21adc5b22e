"""The jobs of a replay, in the order in which they are submitted."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from berth_api.v1.job_pb2 import JobTemplate
from berth_api.v1.submit_pb2 import SubmitJobsRequest

JOBS_PER_REQUEST = 1000


@dataclass(frozen=True)
class Workload:
    names: list[str]
    shapes: Sequence[Hashable]  # For each job, a key of `templates`.
    templates: Mapping[Hashable, JobTemplate]
    notes: list[str]  # Where the replay departs from the file.

    def __len__(self) -> int:
        return len(self.names)

    def requests(self) -> Iterator[SubmitJobsRequest]:
        for start in range(0, len(self), JOBS_PER_REQUEST):
            request = SubmitJobsRequest()
            batch = slice(start, start + JOBS_PER_REQUEST)
            for name, shape in zip(self.names[batch], self.shapes[batch], strict=True):
                request.jobs.add(name=name, template=self.templates[shape])
            yield request
