"""The one line that an operator carries to a machine, so that it can join and knows whom to trust."""

import base64
import hashlib
import json
import secrets
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from berth_core.errors import InputError

Kind = Literal["cluster", "host"]

_MAX_BYTES = 2**16


@dataclass(frozen=True)
class JoinToken:
    name: str
    secret: str = field(repr=False)
    authorities: bytes = b""  # In PEM form. Empty without TLS, or if the server's certificate is from elsewhere.
    server_name: str = ""  # A name that the server's certificate has. Empty without TLS.
    kind: Kind = "cluster"

    def encode(self) -> str:
        fields = [self.name, self.secret, self.authorities.decode(), self.server_name]
        # zlib's checksum also finds a token that was cut short in copying.
        packed = base64.urlsafe_b64encode(zlib.compress(json.dumps(fields).encode()))
        return f"berth-{self.kind}.{packed.decode().rstrip('=')}"


def new_secret() -> str:
    return secrets.token_urlsafe(32)


def secret_digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def read_join_token(path: Path, kind: Kind = "cluster") -> JoinToken:
    remedy = f'Save all that "berth {kind}s invite" prints in it.'
    try:
        with path.open("rb") as stream:
            content = stream.read(_MAX_BYTES)
    except OSError as error:
        raise InputError(f"cannot read the join token in {path}: {error.strerror}. {remedy}") from None
    # PowerShell redirects as UTF-16, and mail wraps long lines.
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    prefix, _, packed = "".join(content.decode(encoding, errors="replace").split()).partition(".")
    if prefix != f"berth-{kind}":
        raise InputError(f"{path} does not hold a {kind}'s join token. {remedy}")
    try:
        unpacker = zlib.decompressobj()
        name, secret, authorities, server_name = json.loads(
            unpacker.decompress(base64.urlsafe_b64decode(packed + "=="), _MAX_BYTES)
        )
        if unpacker.eof and all(isinstance(each, str) for each in (name, secret, authorities, server_name)):
            return JoinToken(name, secret, authorities.encode(), server_name, kind)
    except (ValueError, TypeError, RecursionError, zlib.error):
        pass
    raise InputError(f"the join token in {path} is cut short or damaged. {remedy}")
