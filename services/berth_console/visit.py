"""One request of someone who has signed in."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from berth_api.v1.sign_in_pb2 import WhoAmIResponse
from berth_console.api import Api


@dataclass(frozen=True)
class Visit:
    request: web.Request
    api: Api
    me: WhoAmIResponse


# Returns the visit, or raises RefusalError with the status 401. A stream calls it again for each update.
ADMIT = web.AppKey[Callable[[web.Request], Awaitable[Visit]]]("admit")
