"""The files by which a worker finds its agent. The command line imports this, so it imports nothing heavy."""

from pathlib import Path

from berth_core.errors import InputError

# In the cluster's state folder.
ADDRESS_FILE = "worker-address"
TOKEN_FILE = "worker-token"
AUTHORITY_FILE = "worker-ca.crt"  # Only if the port has TLS and the agent has no certificate from the mesh.
_SHORTEST_TOKEN, _LONGEST_TOKEN = 16, 1024


def read_token(file: Path) -> str:
    try:
        with open(file, "rb") as stream:
            content = stream.read(4 * _LONGEST_TOKEN)
    except OSError as error:
        raise InputError(f"cannot read the worker token in {file}: {error.strerror}") from None
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    token = content.decode(encoding, errors="replace").strip()
    if not (_SHORTEST_TOKEN <= len(token) <= _LONGEST_TOKEN and token.isascii() and token.isprintable()):
        raise InputError(
            f"{file}: a worker token is one line of {_SHORTEST_TOKEN} to {_LONGEST_TOKEN} ASCII characters. "
            f'Copy the file "{TOKEN_FILE}" from the cluster\'s state folder, or make one with "openssl rand -hex 32".'
        )
    return token
