"""What `berth login` keeps: a file for each mesh, and the address of the latest."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from berth._errors import AccessDeniedError, BerthError, UnavailableError
from berth._sign_in import sign_ins_folder
from berth_runtime.disk import sync_path

_LOCK_SECONDS = 30


@dataclasses.dataclass(frozen=True, repr=False)
class SignIn:
    address: str
    team: str = ""
    # How to check the mesh's certificate. The file comes first, since a new authority may be put in it.
    ca_file: str = ""
    ca_pem: str = ""
    tls_name: str = ""
    allow_unencrypted: bool = False
    # The provider.
    issuer: str = ""
    client_id: str = ""
    client_secret: str = ""
    provider_ca_pem: str = ""
    token_endpoint: str = ""
    revocation_endpoint: str = ""
    subject: str = ""
    # The times are by this machine's clock, which may differ from the provider's.
    id_token: str = ""
    refresh_token: str = ""
    refresh_at: float = 0.0
    expires_at: float = 0.0


def canonical(address: str) -> str:
    return ",".join(sorted(set(address.lower().replace(",", " ").split())))


def latest_address() -> str:
    try:
        return (sign_ins_folder() / "latest").read_text("utf-8-sig", errors="replace").strip()
    except OSError:
        return ""


class SignInFile:
    """Change it only while it is `locked`."""

    def __init__(self, address: str) -> None:
        self.address = canonical(address)
        self._folder = sign_ins_folder()
        self.path = self._folder / f"{quote(self.address, safe=',', errors='replace')[:200]}.json"

    def read(self) -> SignIn:
        try:
            values = json.loads(self.path.read_bytes())
            kinds = {field.name: field.type for field in dataclasses.fields(SignIn)}
            if values["address"] == self.address and all(type(values[name]) is kind for name, kind in kinds.items()):
                return SignIn(**{name: values[name] for name in kinds})
        except FileNotFoundError:
            raise self.sign_in_again("you are not signed in", "NO_TOKEN") from None
        except OSError as error:
            raise self.sign_in_again(f"cannot read {self.path}: {error.strerror}", "BAD_SIGN_IN_FILE") from None
        except (ValueError, KeyError, TypeError):
            pass
        raise self.sign_in_again(f"{self.path} is damaged", "BAD_SIGN_IN_FILE")

    def sign_in_again(self, problem: str, reason: str) -> AccessDeniedError:
        return AccessDeniedError(f'{problem}. Run "berth login {self.address}".', reason)

    @contextmanager
    def locked(self) -> Iterator[None]:
        import filelock

        lock = self._folder / "lock"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(lock, timeout=_LOCK_SECONDS, mode=0o600):
                yield
        except filelock.Timeout:
            problem = (
                f"another program has held {lock} for {_LOCK_SECONDS} seconds. If it is suspended, resume or end it."
            )
            raise UnavailableError(problem, "SIGN_IN_BUSY") from None
        except OSError as error:
            problem = f"cannot write in {self._folder}: {error.strerror}. Mend that, or set XDG_CONFIG_HOME."
            raise BerthError(problem, "BAD_SIGN_IN_FILE") from None

    def write(self, sign_in: SignIn) -> None:
        if not (ignore := self._folder / ".gitignore").exists():  # People keep their configuration in Git.
            _replace(ignore, "*")
        _replace(self.path, json.dumps(dataclasses.asdict(sign_in), indent=2))

    def make_latest(self) -> None:
        _replace(self._folder / "latest", self.address)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        (self._folder / "draft").unlink(missing_ok=True)
        if canonical(latest_address()) == self.address:
            (self._folder / "latest").unlink(missing_ok=True)


def _replace(file: Path, text: str) -> None:
    """Readers take no lock, and a refresh token that a power cut loses cannot be had again."""
    draft = file.with_name("draft")
    with open(draft, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        stream.write(text + "\n")
    sync_path(draft)
    draft.replace(file)
    sync_path(file.parent)
