"""Linux's calls that Python lacks. Elsewhere, or without ctypes, they do nothing."""

import sys

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_PUNCH_HOLE_AND_KEEP_SIZE = 3

try:
    import ctypes

    _library = ctypes.CDLL(None) if sys.platform == "linux" else None
except (ImportError, OSError):
    _library = None


def _set(option: int, on: bool) -> bool:
    return _library is not None and not _library.prctl(option, *map(ctypes.c_ulong, (on, 0, 0, 0)))


def adopt_orphans(on: bool) -> None:
    """Make every descendant stay one, even if it calls setsid or its parent exits."""
    _set(_PR_SET_CHILD_SUBREAPER, on)


def forbid_new_privileges() -> bool:
    return _set(_PR_SET_NO_NEW_PRIVS, True)


def name_process(name: bytes) -> None:
    if _library is not None:
        _library.prctl(_PR_SET_NAME, name)


def punch_hole(descriptor: int, offset: int, size: int) -> None:
    if _library is not None:
        _library.fallocate(descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, ctypes.c_long(offset), ctypes.c_long(size))
