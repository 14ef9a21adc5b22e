"""Keeps a sign-in's ID token fresh, for all the threads and processes that share its file."""

import time
from functools import cached_property

from berth._errors import AccessDeniedError, BerthError
from berth._sign_in.kept import SignIn, SignInFile

_REST_SECONDS = 2.0  # After a refresh that failed.


class Session:
    def __init__(self, address: str) -> None:
        self.file = SignInFile(address)
        self._refused: SignIn | None = None
        self._failure: BerthError | None = None
        self._rest_until = 0.0

    @cached_property
    def sign_in(self) -> SignIn:
        return self.file.read()

    @cached_property
    def team(self) -> str:
        """A later sign-in must not move a running program to another team."""
        return self.sign_in.team

    def is_due(self) -> bool:
        return self.sign_in is self._refused or time.time() >= self.sign_in.refresh_at

    def note_refusal(self, token: str) -> None:
        if (sign_in := self.sign_in).id_token == token:
            self._refused = sign_in

    def refresh(self) -> None:
        """It blocks. A failure is raised only once the present token is of no use."""
        if time.monotonic() >= self._rest_until:
            try:
                with self.file.locked():
                    if self.is_due() and time.monotonic() >= self._rest_until:  # Another thread may have been first.
                        self.sign_in, self._failure = self._next(), None
            except BerthError as error:
                self._failure, self._rest_until = error, time.monotonic() + _REST_SECONDS
        if (failure := self._failure) and (self.sign_in is self._refused or time.time() >= self.sign_in.expires_at):
            raise failure.with_traceback(None)

    def _next(self) -> SignIn:
        kept = self.file.read()  # A provider may end the whole sign-in if a refresh token is used twice.
        if (kept.issuer, kept.subject) != (self.sign_in.issuer, self.sign_in.subject):
            problem = f"someone else has signed in to {kept.address} since this program began. Start it again."
            raise AccessDeniedError(problem, "SIGN_IN_EXPIRED")
        if kept != self.sign_in and time.time() < kept.refresh_at:
            return kept
        if not kept.refresh_token:
            raise self.file.sign_in_again("your sign-in has ended", "SIGN_IN_EXPIRED")
        from berth._sign_in import provider

        try:
            reply = provider.post(
                kept, kept.token_endpoint, grant_type="refresh_token", refresh_token=kept.refresh_token
            )
            kept = provider.with_refresh_token(kept, reply)
            try:
                kept = provider.with_tokens(kept, reply)
            finally:
                self.file.write(kept)  # The old refresh token is spent, whatever else the reply held.
        except AccessDeniedError as error:
            problem = f"your sign-in cannot be refreshed: {str(error).rstrip('.')}"
            raise self.file.sign_in_again(problem, "SIGN_IN_EXPIRED") from None
        return kept
