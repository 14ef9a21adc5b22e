"""A person's side of signing in. Every client imports this file, and the rest only if its folder is there."""

import os
from pathlib import Path

SIGN_INS = ("berth", "sign-ins")  # Within the folder for configuration.


def sign_ins_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CONFIG_HOME") or "~/.config"), *SIGN_INS).absolute()
