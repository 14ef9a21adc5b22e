"""Which token may speak for which host. Of each secret, only the digest is kept."""

from collections.abc import Mapping

import grpc
from msgspec.structs import replace

from berth_connectors.hosts.records import Credential, Records
from berth_connectors.hosts.registry import tag_of
from berth_core.errors import InputError
from berth_runtime.errors import CallError
from berth_runtime.rpc.identity import Caller, caller
from berth_runtime.rpc.join_tokens import new_secret, secret_digest

_SHORTEST_SECRET = 32


class Credentials:
    """A change counts at once, and is durable when the records are next saved."""

    def __init__(self, records: Records, stored: Mapping[str, Credential]) -> None:
        self._records = records
        self._by_name: dict[str, Credential] = {}
        self._by_tag: dict[str, Credential] = {}
        self._names: dict[str, str] = {}  # By the digest of a credential or of an invitation.
        self._shared: bytes | None = None
        for name, credential in stored.items():
            self._remember(name, credential)

    def share(self, token: str) -> None:
        """Let this token speak for every host that has no credential of its own, and is not revoked."""
        self._shared = secret_digest(token)

    def of(self, name: str) -> Credential:
        return self._by_name.get(name, Credential())

    def names(self) -> list[str]:
        return [name for name, each in self._by_name.items() if each.bars_shared or each.is_invited]

    def invite(self, name: str, expires_at: float) -> str:
        """Return the invitation's secret. It replaces an earlier one, and a credential stays until it is used."""
        for unused in self._by_name.keys() - self.names():
            self._set(unused, None)
        secret = new_secret()
        self._set(name, replace(self.of(name), invitation=secret_digest(secret), expires_at=expires_at))
        return secret

    def redeem(self, secret: str) -> str | None:
        """Spend the caller's invitation on a credential. Return its host, or None if this repeats a call that did."""
        shown, digest = bytes.fromhex(caller.get().token), secret_digest(secret)
        name = self._names.get(shown.hex(), "")
        known = self.of(name)
        if shown == known.invitation and digest == known.digest:
            return None
        if shown != known.invitation or not known.is_invited:
            message = 'the join token is used or has expired. Make another with "berth hosts invite".'
            raise CallError(grpc.StatusCode.UNAUTHENTICATED, "JOIN_TOKEN_REFUSED", message)
        if len(secret) < _SHORTEST_SECRET or digest == self._shared or digest.hex() in self._names:
            raise InputError(f"a host's credential is a new random secret of at least {_SHORTEST_SECRET} characters")
        self._set(name, Credential(digest=digest, invitation=shown))
        return name

    def revoke(self, name: str) -> None:
        self._set(name, Credential(revoked=True))

    async def authenticate(self, token: str) -> Caller | None:
        """What the caller may do is judged at each use, since it can change while a stream is open."""
        digest = secret_digest(token)
        return Caller("worker", token=digest.hex()) if digest == self._shared or digest.hex() in self._names else None

    def require_host(self, name: str) -> None:
        self._require(tag_of(name), f'the host "{name[:253]}"')

    def require_run(self, uid: str) -> None:
        """The UID names its host, also when the run has long been forgotten."""
        self._require(uid.rpartition("-")[2], "the host of that run")

    def _require(self, tag: str, what: str) -> None:
        known = self._by_tag.get(tag, Credential())
        if bytes.fromhex(caller.get().token) != (known.digest if known.bars_shared else self._shared):
            state = "is revoked" if known.revoked else "has a credential of its own" if known.digest else "is another"
            remedy = 'Give its worker a token from "berth hosts invite", with --join-token-file.'
            message = f"this token cannot speak for {what}, which {state}. {remedy}"
            raise CallError(grpc.StatusCode.PERMISSION_DENIED, "NOT_THIS_HOST", message)

    def _set(self, name: str, credential: Credential | None) -> None:
        if earlier := self._by_name.pop(name, None):
            self._by_tag.pop(tag_of(name), None)
            for digest in (earlier.digest, earlier.invitation):
                self._names.pop(digest.hex(), None)
        if credential:
            self._remember(name, credential)
        self._records.set_credential(name, credential)

    def _remember(self, name: str, credential: Credential) -> None:
        self._by_name[name] = self._by_tag[tag_of(name)] = credential
        self._names |= {digest.hex(): name for digest in (credential.digest, credential.invitation) if digest}
