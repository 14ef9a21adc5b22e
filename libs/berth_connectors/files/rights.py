"""Gives one thread a Unix account's access to files, which Linux keeps for each thread."""

import ctypes
import errno
import platform

Ids = tuple[int, int, tuple[int, ...]]  # A user, a group and further groups.

# The C library's setgroups changes every thread, so it takes the system call itself.
_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "loongarch64": 159, "ppc64le": 81, "s390x": 206}
_ONLY_ASK = ctypes.c_uint(2**32 - 1)


def limit_this_thread(uid: int, gid: int, groups: tuple[int, ...]) -> None:
    """For good, so the thread must serve nothing else afterwards. It also loses root's right to pass any check."""
    if platform.system() == "Linux" and (call := _SETGROUPS.get(platform.machine())):
        libc = ctypes.CDLL(None)
        failed = libc.syscall(ctypes.c_long(call), ctypes.c_long(len(groups)), (ctypes.c_uint * len(groups))(*groups))
        for change, wanted in ((libc.setfsgid, gid), (libc.setfsuid, uid)):
            change(ctypes.c_uint(wanted))  # It reports no failure.
            failed |= ctypes.c_uint(change(_ONLY_ASK)).value != wanted
        if not failed:
            return
    raise OSError(errno.EPERM, "this machine cannot take on the rights of the job's account")
