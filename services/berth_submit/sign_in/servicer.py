"""The SignIn service's calls."""

from typing import TYPE_CHECKING

from berth_api.v1 import sign_in_pb2 as pb
from berth_ledger.db.database import Ledger
from berth_runtime.rpc.identity import caller
from berth_runtime.server.interceptor import Context, for_anyone
from berth_submit.sign_in.entries import note_sign_in
from berth_submit.views import write_time

if TYPE_CHECKING:
    from berth_submit.sign_in.people import People


class SignInServicer:
    def __init__(self, people: "People | None", ledger: Ledger, console_url: str) -> None:
        self._console_url = console_url
        self._ledger = ledger
        self._provider = people.provider if people else None

    @for_anyone
    async def GetSignIn(self, _: object, context: Context) -> pb.GetSignInResponse:
        if self._provider is None:
            return pb.GetSignInResponse(console_url=self._console_url)
        settings = self._provider.settings
        return pb.GetSignInResponse(
            issuer=settings.issuer,
            client_id=settings.client_id,
            scopes=settings.scopes,
            client_secret=settings.public_client_secret,
            ca_pem=self._provider.authorities,
            console_url=self._console_url,
        )

    async def WhoAmI(self, request: pb.WhoAmIRequest, context: Context) -> pb.WhoAmIResponse:
        who = caller.get()
        if request.signing_in and who.sign_in:
            await self._ledger.write(note_sign_in, who.administrator or who)
        return pb.WhoAmIResponse(
            user=who.user,
            person=who.person,
            admin=who.admin,
            teams=who.sign_in.teams if who.sign_in else (),
            token=who.token,
            expire_time=write_time(who.expires_at),
        )
