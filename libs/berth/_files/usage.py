"""The messages for a user's part of the store."""

from collections.abc import Iterable

from berth._messages import as_list, build
from berth._types import Id, JobFiles, StoreUsage
from berth_api.v1 import files_pb2

GET_USAGE = files_pb2.GetStoreUsageRequest()


def store_usage(response: files_pb2.GetStoreUsageResponse) -> StoreUsage:
    jobs = tuple(JobFiles(id=job.id, name=job.name, ended=job.ended, size=job.size) for job in response.jobs)
    return StoreUsage(used=response.used, quota=response.quota, jobs=jobs)


def delete_files(ids: Id | Iterable[Id], unused: bool, reason: str) -> files_pb2.DeleteFilesRequest:
    return build(files_pb2.DeleteFilesRequest, ids=as_list(ids, "ids"), unused=unused, reason=reason)
