"""Gives a person the teams and the rights that the configuration has for them now."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import grpc

from berth_runtime.config.schema import Config
from berth_runtime.config.sign_in import Membership, Oidc
from berth_runtime.doctor.report import Check, warning
from berth_runtime.errors import CallError
from berth_runtime.rpc.identity import SIGN_IN_TOKEN, Caller, SignIn, not_in_team
from berth_submit.api.authentication import digest
from berth_submit.sign_in.id_tokens import AGAIN, BY_SUBJECT, Person, require_unexpired, verify
from berth_submit.sign_in.provider import Key, Provider, quoted

_MAX_VERIFIED = 4096
_STREAM_HOURS = 24  # How long a stream may outlive the token that opened it.


@dataclass(slots=True)
class _Verified:
    person: Person
    keys: tuple[Key, ...]  # The provider's, when the signature was checked.
    judged: tuple[Config, Caller] | None = None


class People:
    def __init__(self, settings: Oidc, config: Callable[[], Config]) -> None:
        self.provider = Provider(settings)
        self._config = config
        self._verified: dict[bytes, _Verified] = {}  # By the token's digest, oldest first.

    async def authenticate(self, token: str) -> Caller:
        key = digest(token)
        known = self._verified.get(key)
        if known is None or known.keys is not self.provider.keys:
            known = self._verified[key] = _Verified(await verify(token, self.provider), self.provider.keys)
            if len(self._verified) > _MAX_VERIFIED:
                del self._verified[next(iter(self._verified))]
        require_unexpired(known.person)
        config = self._config()
        if known.judged is None or known.judged[0] is not config:
            known.judged = config, self._judge(known.person, key.hex())
        return known.judged[1]

    async def check(self) -> list[Check]:
        config, checks = self._config(), await self.provider.check()
        if not any(each.groups or each.people for each in (config.administrators, *config.teams.values())):
            checks.append(warning("sign-in", "whoever signs in is refused. List someone in teams or administrators."))
        return checks

    def _judge(self, person: Person, token_id: str) -> Caller:
        config = self._config()
        teams = tuple(name for name, members in config.teams.items() if self._is_among(person, members))
        admin = self._is_among(person, config.administrators)
        if not teams and not admin:
            groups = f" Their groups are {quoted(sorted(person.groups))}." if person.groups else ""
            raise not_in_team(
                f"{person.name} is in no team.{groups}{person.doubts} "
                'An administrator can add them, or a group of theirs, to "teams" in the configuration.'
            )
        sign_in = SignIn(teams, person.own_user, partial(self._recheck, person), person.session, token_id)
        user = teams[0] if teams else person.own_user
        return Caller(user, admin, SIGN_IN_TOKEN, person.name, person.expires_at, sign_in)

    def _recheck(self, person: Person, opened: Caller) -> None:
        """A client cannot hand a stream a newer token, so neither its expiry nor a rotation of keys ends one."""
        if time.time() > person.expires_at + _STREAM_HOURS * 3600:
            message = f"the ID token that opened this stream expired {_STREAM_HOURS} hours ago. {AGAIN}"
            raise CallError(grpc.StatusCode.UNAUTHENTICATED, "SIGN_IN_EXPIRED", message)
        config = self._config()
        team = None if opened.admin else config.teams.get(opened.user)
        if not (team and self._is_among(person, team)) and not self._is_among(person, config.administrators):
            raise not_in_team(f"{person.name} has lost the rights that opened this stream. Ask an administrator.")

    def _is_among(self, person: Person, members: Membership) -> bool:
        if not person.groups.isdisjoint(members.groups) or BY_SUBJECT + person.subject in members.people:
            return True
        # Beyond ASCII, two addresses can have one lower case.
        if self.provider.settings.name_claim == "email" and person.name.isascii() and not _is_subject(person.name):
            return person.name.lower() in map(str.lower, members.people)
        return person.name in members.people


def _is_subject(name: str) -> bool:
    return name.lower().startswith(BY_SUBJECT)
