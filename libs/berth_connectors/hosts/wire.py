"""Converts between the core's values and the offer stream's messages, and checks what a host says."""

import math
import re

from berth_api.v1 import job_pb2
from berth_api.v1 import offers_pb2 as pb
from berth_connectors.hosts.records import HostRecord
from berth_connectors.hosts.resources import read_room
from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.model import Ability, EndReason, Phase, RunStatus
from berth_core.syntax.labels import check_dns_name, check_label_key, check_label_value
from berth_core.syntax.node_files import HOSTNAME_LABEL
from berth_runtime.proto_codec import read_use, write_use

_MAX_ATTRIBUTES = 256
_MAX_MESSAGE = 2000
_MAX_TIME = 2**37  # Beyond it, a time is no date.
_ADDRESS = re.compile(r"[A-Za-z0-9._:-]{1,253}")
_ID = re.compile(r"[!-~]{1,256}")
# The others are the scheduler's to give.
_HOST_REASONS = frozenset(EndReason) - {
    EndReason.GROUP_FAILED,
    EndReason.GIVEN_UP,
    EndReason.PREEMPTED,
    EndReason.MOVED,
}


def read_hello(hello: pb.HostHello) -> HostRecord:
    name = check_dns_name(hello.name)
    if not _ADDRESS.fullmatch(hello.address):
        raise InputError(f"{describe(hello.address)} is not a host's address; give a host name or an IP address")
    if not _ID.fullmatch(hello.store_id) or not _ID.fullmatch(hello.vm_id or "-"):
        raise InputError("a store id, and a VM id if there is one, take 1 to 256 ASCII characters and no space")
    if len(hello.attributes) > _MAX_ATTRIBUTES:
        raise InputError(f"a host may have up to {_MAX_ATTRIBUTES} attributes; give fewer")
    attributes = {check_label_key(key): check_label_value(value) for key, value in sorted(hello.attributes.items())}
    able = {Ability.PROCESSES: hello.runs_processes, Ability.CONTAINERS: hello.runs_containers}
    able[Ability.FILES] = hello.carries_files
    able[Ability.INTERACTIVE] = hello.takes_execs
    able[Ability.GPU_SHARES] = hello.shares_gpus
    return HostRecord(
        name=name,
        store_id=hello.store_id,
        vm_id=hello.vm_id,
        address=hello.address,
        attributes=attributes | {HOSTNAME_LABEL: name[:63].rstrip(".-")},
        total=read_room(hello.total),
        abilities=frozenset(ability for ability, has in able.items() if has),
        users=frozenset(hello.users) or None,
    )


def is_news(status: RunStatus, known: RunStatus) -> bool:
    """A live run may also have a new message, on what it waits for."""
    return status.phase > known.phase or (status.phase is known.phase < Phase.ENDED and status.message != known.message)


def write_status(uid: str, status: RunStatus) -> pb.HostRun:
    return pb.HostRun(
        uid=uid,
        state=pb.HostRunState.ValueType(status.phase),
        end_reason=job_pb2.EndReason.ValueType(status.reason or 0),
        exit_code=status.exit_code,
        message=status.message,
        start_time=status.started_at,
        end_time=status.ended_at,
        use=write_use(status.use),
    )


def read_status(run: pb.HostRun) -> RunStatus:
    ended = run.state == pb.HOST_RUN_STATE_ENDED
    if not Phase.INERT <= run.state <= Phase.GONE or (ended and int(run.end_reason) not in _HOST_REASONS):
        raise InputError(f"run {describe(run.uid)} needs a state and, once it has ended, a reason that a host may give")
    if not all(math.isfinite(time) and 0 <= time < _MAX_TIME for time in (run.start_time, run.end_time)):
        raise InputError(f"run {describe(run.uid)} has a time that is no date; give seconds since 1970, or 0")
    return RunStatus(
        Phase(run.state),
        EndReason(run.end_reason) if ended else None,
        run.exit_code if run.HasField("exit_code") else None,
        run.message[:_MAX_MESSAGE],
        run.start_time,
        run.end_time,
        use=read_use(run.use) if ended and run.HasField("use") else None,
    )
