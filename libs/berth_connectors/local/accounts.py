"""Maps Berth's users to Unix accounts, and checks what those accounts can reach. Blocks."""

import hashlib
import os
import pwd
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from berth_core.errors import InputError

EVERYONE_ELSE = "*"
_NUMERIC = re.compile(r"([0-9]{1,10})(?::([0-9]{1,10}))?")
_NO_ID = 2**32 - 1  # To the kernel, this means "leave it as it is".


class Account(msgspec.Struct, frozen=True):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    name: str = ""
    home: str = ""  # Empty if it has none of its own.


def find_accounts(users: Mapping[str, str]) -> dict[str, Account]:
    if users and os.geteuid() != 0:
        raise InputError("only root can run jobs as other Unix users; start Berth as root, or map no users")
    return {user: _find_account(user, name) for user, name in users.items()}


def _find_account(user: str, name: str) -> Account:
    numeric = _NUMERIC.fullmatch(name)
    if numeric and numeric[2]:
        account = Account(int(numeric[1]), int(numeric[2]))
    else:
        try:
            entry = pwd.getpwuid(int(name)) if numeric else pwd.getpwnam(name)
        except (KeyError, ValueError, OverflowError):
            if not numeric:
                raise InputError(
                    f'the user "{user}" is mapped to "{name}", which is no Unix account here; '
                    "create it, or give a UID or UID:GID"
                ) from None
            account = Account(int(name), int(name))
        else:
            groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
            has_home = os.path.isdir(entry.pw_dir) and os.stat(entry.pw_dir).st_uid == entry.pw_uid
            account = Account(entry.pw_uid, entry.pw_gid, groups, entry.pw_name, entry.pw_dir if has_home else "")
    if not all(0 < number < _NO_ID for number in (account.uid, account.gid, *account.groups)):
        raise InputError(
            f'the user "{user}" is mapped to "{name}", which is root, in its group, or out of range; '
            "choose an ordinary account"
        )
    return account


def require_private(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists() and ((found := path.stat()).st_mode & 0o077 or found.st_uid != os.geteuid()):
            raise InputError(f"jobs could read {path}; make root its owner, and run: chmod go= {path}")


def open_work_root(chosen: Path | None, state_folder: Path) -> Path:
    """Return a folder that accounts can pass through, but neither list nor change."""
    root = chosen or Path("/var/tmp", f"berth-work-{hashlib.sha256(bytes(state_folder.resolve())).hexdigest()[:16]}")
    try:
        if not os.path.lexists(root):
            root.mkdir()
            root.chmod(0o711)
        found = root.lstat()
    except OSError as error:
        raise InputError(f"cannot make {root} for jobs to work in ({error.strerror}); set another workDir") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise InputError(f"{root} must be a folder that only root can write to; mend that, or set another workDir")
    root = root.resolve()
    for folder in (root, *root.parents):
        if not folder.stat().st_mode & stat.S_IXOTH:
            raise InputError(f"jobs cannot reach {root}, since {folder} is closed to them; set another workDir")
    return root
