"""What a joined agent keeps on disk: its key and certificate, whom it trusts, and the mesh's last welcome."""

import time
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from berth_connectors.durable import write_atomically
from berth_core.errors import InputError
from berth_runtime.disk import sync_path
from berth_runtime.rpc.issuing import certificate_of, new_key
from berth_runtime.rpc.join_tokens import JoinToken
from berth_runtime.state_dir import MEMBERSHIP_FILE

_FORMAT = 1


class Identity(msgspec.Struct, frozen=True):
    key: bytes  # In PEM form, as is the chain.
    chain: bytes
    received_at: float

    def __repr__(self) -> str:
        return "Identity(...)"

    @property
    def expires_at(self) -> float:
        return certificate_of(self.chain).not_valid_after_utc.timestamp()

    @property
    def renew_at(self) -> float:
        """By this machine's clock alone, so that a wrong one neither renews without end nor too late."""
        life = self.expires_at - certificate_of(self.chain).not_valid_before_utc.timestamp()
        left = self.expires_at - self.received_at
        return self.received_at + (left if life / 2 < left < life else life) / 3

    def seconds_to_renewal(self, now: float) -> float:
        """A clock that was ahead when the certificate came, and has been put right, says nothing of its age."""
        return 0 if now < self.received_at else self.renew_at - now

    def sign(self, challenge: bytes) -> bytes:
        return _load(self.key).sign(b"berth lane " + challenge, ec.ECDSA(hashes.SHA256()))


class Welcome(msgspec.Struct, frozen=True):
    settings: str
    labels: dict[str, str]
    pool: str
    authorities: bytes
    caller_token: str


class Record(msgspec.Struct, frozen=True):
    format: int = _FORMAT
    token: JoinToken | None = None  # The one that was spent on the first certificate.
    identity: Identity | None = None
    previous: Identity | None = None  # Before the last renewal. A ledger that is restored may list only this one.
    welcome: Welcome | None = None
    # Stored before the token is sent, so that the same request can be made again after a crash.
    next_token: JoinToken | None = None
    next_key: bytes = b""


class Membership:
    """All is in one file, so that a crash never parts a key from its certificate."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / MEMBERSHIP_FILE
        self.record = self._read()

    def update(self, **changes: object) -> None:
        """Blocks for a flush. Nothing changes unless it is stored."""
        record = msgspec.structs.replace(self.record, **changes)
        if record == self.record:
            return
        try:
            write_atomically(self._path, msgspec.json.encode(record), private=True)
            sync_path(self._path.parent.parent)  # The cluster's folder may be new.
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}. Check the state folder's disk.") from None
        self.record = record

    def _read(self) -> Record:
        remedy = "Restore it, or delete it, revoke the cluster and invite it again. Its runs stay."
        try:
            content = self._path.read_bytes()
            if (found := msgspec.json.decode(content, type=_Stamp).format) > _FORMAT:
                raise InputError(f"{self._path} has format {found}, and this Berth reads up to {_FORMAT}. Upgrade it.")
            return msgspec.json.decode(content, type=Record)
        except FileNotFoundError:
            return Record()
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}. Run the agent as its owner.") from None
        except msgspec.DecodeError:
            raise InputError(f"{self._path} is damaged. {remedy}") from None


class _Stamp(msgspec.Struct):
    format: int


def make_key() -> bytes:
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return new_key().private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)


def public_part(key: bytes) -> bytes:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return _load(key).public_key().public_bytes(serialization.Encoding.DER, form)


def identity_from(key: bytes, chain: bytes) -> Identity:
    """For a certificate that has just come. One that is no good must not take the place of one that is."""
    try:
        if certificate_of(chain).public_key() == _load(key).public_key():
            return Identity(key, chain, time.time())
    except ValueError:
        pass
    raise InputError("the answer holds no certificate for this agent's key. Check that --join names Submit.")


def _load(key: bytes) -> ec.EllipticCurvePrivateKey:
    loaded = serialization.load_pem_private_key(key, None)
    assert isinstance(loaded, ec.EllipticCurvePrivateKey)
    return loaded
