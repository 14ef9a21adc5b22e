"""The Token service's calls."""

from berth_api.v1 import token_pb2 as pb
from berth_core.errors import AlreadyExistsError, InputError, NotFoundError
from berth_ledger import audit, tokens
from berth_ledger.audit import Author
from berth_ledger.db.database import Ledger, Transaction
from berth_runtime.rpc.identity import SIGN_IN_TOKEN, caller, checked_name, require_admin
from berth_runtime.server.interceptor import Context
from berth_submit.api.authentication import STATE_FOLDER_TOKEN, Credentials, digest, new_secret
from berth_submit.authors import administrator, author
from berth_submit.views import page_size, plain_text, write_time

_MAX_LIFETIME_SECONDS = 36_525 * 86_400


class TokenServicer:
    def __init__(self, ledger: Ledger, credentials: Credentials) -> None:
        self._ledger = ledger
        self._credentials = credentials

    async def CreateToken(self, request: pb.CreateTokenRequest, context: Context) -> pb.CreateTokenResponse:
        by = administrator("make tokens", request.reason)
        user, name = checked_name(request.user, "a user's"), checked_name(request.name, "a token's")
        if name == STATE_FOLDER_TOKEN:
            raise InputError(f'"{name}" is the name of the token in the state folder. Choose another.')
        seconds = request.lifetime_seconds if request.HasField("lifetime_seconds") else None
        if seconds is not None and not 0 < seconds <= _MAX_LIFETIME_SECONDS:
            raise InputError("a token must last more than 0 seconds and at most 100 years. For ever, give no expiry.")
        secret = new_secret()

        def create(transaction: Transaction) -> tokens.Token | None:
            made = tokens.create(
                transaction, digest(secret), user, name, admin=request.admin, by=by.name, seconds=seconds
            )
            if made:
                expires = audit.time_text(made.expires_at) if made.expires_at else "never"
                after = {"role": "admin" if made.admin else "user", "expires": expires}
                audit.note(transaction, by, "token.create", f"{user}/{name}", None, after)
            return made

        token = await self._ledger.write(create)
        if token is None:
            message = f'{user} has or had a token "{name}". Choose another name, and revoke that token if it is lost.'
            raise AlreadyExistsError("TOKEN_EXISTS", message)
        return pb.CreateTokenResponse(token=_write(token), secret=secret)

    async def ListTokens(self, request: pb.ListTokensRequest, context: Context) -> pb.ListTokensResponse:
        user = "" if caller.get().admin and not request.user else _whose(request.user, "list")
        last_user, _, last_name = plain_text(request.page_token, "the page token", 300).partition("/")
        size = page_size(request.page_size)
        found = await self._ledger.read(tokens.page, user, (last_user, last_name), size)
        following = f"{found[-1].owner}/{found[-1].name}" if len(found) == size else ""
        return pb.ListTokensResponse(tokens=map(_write, found), next_page_token=following)

    async def RevokeToken(self, request: pb.RevokeTokenRequest, context: Context) -> pb.RevokeTokenResponse:
        who = caller.get()
        if who.sign_in and who.token == SIGN_IN_TOKEN:  # Others rely on them, and may outrank a member.
            require_admin("revoke a team's tokens")
        user, name = _whose(request.user, "revoke"), checked_name(request.name, "a token's")
        if name == STATE_FOLDER_TOKEN:
            raise InputError('to replace that token, delete the file "token" in the state folder and restart Berth.')
        token = await self._ledger.write(_revoke, author(request.reason), user, name)
        if token is None:
            message = f'{user} has no token "{name}". "berth token list" shows the names.'
            raise NotFoundError("NO_SUCH_TOKEN", message)
        await self._credentials.renew()
        return pb.RevokeTokenResponse(token=_write(token))


def _revoke(transaction: Transaction, by: Author, user: str, name: str) -> tokens.Token | None:
    def look() -> audit.Values:
        return {"revoked": str(tokens.is_revoked(transaction, user, name)).lower()}

    with audit.change(transaction, by, "token.revoke", f"{user}/{name}", look):
        return tokens.revoke(transaction, user, name)


def _whose(user: str, verb: str) -> str:
    if user in ("", caller.get().user):
        return caller.get().user
    require_admin(f"{verb} another user's tokens")
    return checked_name(user, "a user's")


def _write(token: tokens.Token) -> pb.Token:
    return pb.Token(
        user=token.owner,
        name=token.name,
        admin=bool(token.admin),
        creator=token.created_by,
        create_time=write_time(token.created_at),
        expire_time=write_time(token.expires_at),
        revoke_time=write_time(token.revoked_at),
    )
