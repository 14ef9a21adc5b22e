"""One request of someone who has signed in."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from berth_api.v1.job_pb2 import Job
from berth_api.v1.sign_in_pb2 import WhoAmIResponse
from berth_api.v1.submit_pb2 import GetJobRequest
from berth_console.api import Api


@dataclass(frozen=True)
class Visit:
    request: web.Request
    api: Api
    me: WhoAmIResponse

    @property
    def is_update(self) -> bool:
        return self.request.headers.get("Accept") == "text/event-stream"

    async def job(self) -> Job:
        """Return the job whose id is in the path."""
        job: Job = (await self.api.call(GetJobRequest(id=self.request.match_info["id"]))).job
        return job


# Returns the visit, or raises RefusalError with the status 401. A stream calls it again for each update.
ADMIT = web.AppKey[Callable[[web.Request], Awaitable[Visit]]]("admit")
