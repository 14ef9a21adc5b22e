"""Turns a launch into a command for the runner, with the account, limits and engine that this machine has for it."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from berth_connectors.files.carrier import CHECKPOINT, WORK, Cargo
from berth_connectors.files.keeper import RunFiles
from berth_connectors.files.transfer import CHECKPOINT_VARIABLE
from berth_connectors.gangs import gang_environment
from berth_connectors.interface import INDEX_VARIABLE, SHARE_VARIABLE, Launch
from berth_connectors.local.accounts import EVERYONE_ELSE, Account, find_accounts, open_work_root, require_private
from berth_connectors.local.cgroups import Cgroups
from berth_connectors.local.engines import find_engine
from berth_connectors.local.gpus import VISIBLE_VARIABLE
from berth_connectors.local.mps import Mps
from berth_connectors.local.pods import PLAIN_ENVIRONMENT, clean_environment, read_task, read_time_limit
from berth_connectors.local.run_folder import Command
from berth_core.errors import InputError
from berth_core.jobspec.files import files_of
from berth_core.model import WHOLE_GPU, Ability
from berth_runtime.config.runner import RunnerSettings

_IN_CONTAINER = "/berth"
_log = logging.getLogger(__name__)


class Grant(NamedTuple):
    """What a run has to itself. The caller picks these, and keeps them in `Command.note` to know them again."""

    gpu_ids: Sequence[str] = ()
    ports: Sequence[int] = ()
    gang_address: tuple[str, int] | None = None  # Where rank 0 listens. Needed for a member of a gang.
    gpu_share: int = 0  # In thousandths, if it has only a part of its GPU.


class Launcher:
    def __init__(
        self, settings: RunnerSettings, folder: Path, node: str, gpu_ids: Sequence[str], secrets: Sequence[Path] = ()
    ) -> None:
        """Look the machine over. `folder` is the runner's, and `secrets` are files that no job may read.

        Blocks, and raises InputError for a cause that the operator must mend.
        """
        self._node = node
        self._outputs = folder.absolute() / "output"
        # Also where none is offered, since the machine may have some that this process must leave alone.
        self._has_gpus = bool(gpu_ids) or VISIBLE_VARIABLE in os.environ or bool(shutil.which("nvidia-smi"))
        self._environment = clean_environment()
        self._accounts = find_accounts(settings.users)
        self.mps = Mps(settings.mps_dir, gpu_ids, self._accounts.values()) if settings.mps_dir else None
        if self._accounts:
            folder.chmod(0o700)
            require_private([folder, *secrets])
            self._work_root = open_work_root(settings.work_dir, folder)
        self._cgroups = Cgroups()
        if missing := {"cpu", "memory"} - self._cgroups.parents.keys():
            level = logging.WARNING if self._accounts else logging.INFO
            _log.log(level, "processes get no %s limit, since no cgroup here allows one", " or ".join(sorted(missing)))
        self._engine = find_engine(settings.container_engine, self._cgroups.is_version_1)
        self.abilities = frozenset({Ability.PROCESSES, Ability.CONTAINERS} if self._engine else {Ability.PROCESSES})
        self.abilities |= {Ability.FILES, Ability.GPU_SHARES}
        # Whose jobs may run here. None means everybody's. It goes in `Node.users`, and works
        # only if the connector has Ability.USER_ACCOUNTS.
        self.users = None if not self._accounts or EVERYONE_ELSE in self._accounts else frozenset(self._accounts)

    def command(self, launch: Launch, grant: Grant) -> Command:
        """Raise InputError for a job that cannot run here."""
        account = self._account(launch.template.user)
        in_container = Ability.CONTAINERS in launch.template.shape.rules.needs
        defaults, fixed = self._variables(launch, grant, in_container)
        work_folder = str(self._work_root / launch.key) if account else ""
        if (cargo := self._cargo(launch, account, in_container)) and cargo.files.checkpoint:
            fixed[CHECKPOINT_VARIABLE] = cargo.files.checkpoint_seen_at or cargo.files.checkpoint
        if in_container:
            inherited = {"PYTHONUNBUFFERED": "1"}
        elif account:
            name = account.name or str(account.uid)
            inherited = PLAIN_ENVIRONMENT | {"HOME": account.home or work_folder, "USER": name, "LOGNAME": name}
        else:
            inherited = self._environment
        # Where users share a machine, nobody may take more than was booked unless the job says so.
        task = read_task(launch.template.pod, self._node, inherited | defaults, fixed, cap_at_requests=bool(account))
        if cargo and cargo.files.work:
            task = task._replace(workdir=cargo.files.work_seen_at)
        argv = [*task.command, *task.args]
        command = Command(argv, task.env, task.workdir, task.time_limit, task.grace_seconds, cargo=cargo)
        command = replace(
            command, gpu_ids=list(grant.gpu_ids), gpu_share=grant.gpu_share, memory_limit=task.limits.memory_bytes
        )
        if not task.image and not in_container:
            cgroups = self._cgroups.plan(launch.key, task.limits)
            return replace(command, account=account, work_folder=work_folder, cgroups=cgroups)
        if not (self._engine and in_container):
            raise InputError(
                f'{self._node} cannot run the image "{task.image}"; install podman or docker there, '
                "or remove the image to run the command as a plain process"
            )
        container = self._engine.container(
            image=task.image,
            command=task.command,
            args=task.args,
            env=task.env,
            workdir=task.workdir,
            account=account,
            limits=task.limits,
            memory_bytes=task.memory_bytes,
            gpu_ids=grant.gpu_ids,
            mounts=cargo.mounts if cargo else {},
            mps_pipes=self.mps.pipes if self.mps and grant.gpu_share else None,
        )
        # With no command of its own, a record cannot be mistaken for a process's.
        return replace(command, argv=[], env={}, workdir=os.curdir, container=container)

    def _cargo(self, launch: Launch, account: Account | None, in_container: bool) -> Cargo | None:
        if not (wanted := files_of(launch.template.pod)):
            return None
        work, checkpoint, ids = self._outputs / launch.key / WORK, self._outputs / launch.key / CHECKPOINT, None
        if account:
            work, checkpoint = self._work_root / launch.key, self._work_root / f"{launch.key}.{CHECKPOINT}"
            ids = account.uid, account.gid, () if in_container else account.groups
        files = RunFiles(
            launch.job_id,
            work=str(work) if wanted.upload or wanted.keep or wanted.inputs else "",
            keep=wanted.keep,
            checkpoint=str(checkpoint) if wanted.checkpoint else "",
            work_seen_at=f"{_IN_CONTAINER}/{WORK}" if in_container else "",
            checkpoint_seen_at=f"{_IN_CONTAINER}/{CHECKPOINT}" if in_container else "",
            ids=ids,
            inputs=wanted.inputs,
        )
        fetches = bool(wanted.upload or wanted.inputs) or wanted.checkpoint
        return Cargo(files, fetches, in_gang=bool(launch.gang), for_any_user=in_container and not account)

    def _account(self, user: str) -> Account | None:
        account = self._accounts.get(user) or self._accounts.get(EVERYONE_ELSE)
        if self._accounts and not account:
            raise InputError(f'{self._node} has no Unix account for the user "{user}"; ask its operator to map one')
        return account

    def _variables(self, launch: Launch, grant: Grant, in_container: bool) -> tuple[dict[str, str], dict[str, str]]:
        """Return those that the pod may replace, and those that it may not."""
        defaults = {INDEX_VARIABLE: str(launch.completion_index)} if launch.completion_index >= 0 else {}
        defaults |= launch.facts.variables(read_time_limit(launch.template.pod))
        fixed = {"BERTH_JOB_ID": str(launch.job_id), "BERTH_JOB_NAME": launch.job_name, "BERTH_RUN_ID": launch.key}
        if launch.gang and grant.gang_address:
            gang_defaults, gang_fixed = gang_environment(launch.gang, *grant.gang_address)
            defaults |= gang_defaults
            fixed |= gang_fixed
        if grant.ports:
            fixed["BERTH_PORTS"] = ",".join(map(str, grant.ports))
            fixed |= {f"BERTH_PORT_{index}": str(port) for index, port in enumerate(grant.ports)}
        if in_container:  # NVIDIA's runtime mounts whichever GPUs this names, so neither job nor image may set it.
            fixed["NVIDIA_VISIBLE_DEVICES"] = ",".join(grant.gpu_ids) or "void"
        if self._has_gpus or grant.gpu_ids:
            # A job that asks for none sees none. The order is the one in which nvidia-smi counts.
            visible = map(str, range(len(grant.gpu_ids))) if in_container else grant.gpu_ids
            devices = {VISIBLE_VARIABLE: ",".join(visible), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            (fixed if grant.gpu_ids else defaults).update(devices)
        if grant.gpu_share:
            fixed[SHARE_VARIABLE] = f"{grant.gpu_share / WHOLE_GPU:g}"
            if self.mps:
                fixed |= self.mps.variables(grant.gpu_ids[0], grant.gpu_share)
        return defaults, fixed
