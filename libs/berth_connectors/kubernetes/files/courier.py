"""What all the runs with files share: the way to the store, the agent's folder, and turns at transfers."""

import asyncio
import contextlib
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

from berth_api.v1.files_pb2 import ArchiveLimits
from berth_connectors.files.keeper import Keeper, RunFiles, Tell
from berth_connectors.files.route import StoreRoute
from berth_connectors.files.transfer import has_loads
from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.objects import FETCHER, WAITER
from berth_connectors.kubernetes.files.collection import collect
from berth_connectors.kubernetes.files.delivery import deliver
from berth_connectors.kubernetes.files.holdings import Holding, Holdings, Taken
from berth_connectors.kubernetes.files.pipe import Pipe
from berth_connectors.kubernetes.runs.log_files import LogFiles
from berth_connectors.kubernetes.runs.run import Run
from berth_core.errors import InputError, UnavailableError
from berth_core.syntax.globs import Globs
from berth_runtime.tasks import Background

_AT_ONCE, _AT_ONCE_FOR_A_USER = 8, 4  # In each direction.
_DESCRIBE_SECONDS = 2.0
_ENTRIES_UNTIL_TOLD = 1_000_000


class _Turns:
    def __init__(self) -> None:
        self._all = asyncio.Semaphore(_AT_ONCE)
        self._users: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE_FOR_A_USER))

    @contextlib.asynccontextmanager
    async def of(self, run: Run) -> AsyncIterator[None]:
        async with self._users[run.shape.rules.user], self._all:
            yield


class Courier:
    def __init__(self, api: Api, route: StoreRoute, state_dir: Path, cluster: str, log_files: LogFiles) -> None:
        self.api = api
        self.holdings = Holdings(state_dir / "taken")
        self.keeper = Keeper(state_dir, route, f'the agent of the cluster "{cluster}"', self.holdings.remove_files)
        self.found: dict[str, Holding] = {}  # From before a restart.
        self.background = Background()
        self._state_dir = state_dir
        self._log_files = log_files
        self._inward, self._outward = _Turns(), _Turns()
        self._limits: ArchiveLimits | None = None

    async def open(self) -> None:
        await self.keeper.open()
        self.found = await asyncio.to_thread(self.holdings.load, self.keeper.holds)

    async def close(self) -> None:
        await self.background.finish(0)
        await self.keeper.close()

    async def deliver(self, run: Run, on_trouble: Tell, *, same_user: bool) -> None:
        await self.keeper.catch_up(run.job_id)
        transfer = self.keeper.transfer(run.uid, RunFiles(run.job_id), on_trouble)
        described = await transfer.describe()
        self._limits = described.limits
        if described.notice:
            line = "", f"berth: {described.notice}\n".encode()
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._log_files.append, run.uid, FETCHER, "", 0, [line])
        if has_loads(described):
            async with self._inward.of(run):
                await deliver(Pipe(self.api, run.pod, FETCHER), transfer, described, same_user=same_user)

    async def take(self, run: Run, folder: str, globs: Globs) -> Taken:
        """Raises UnavailableError for what another try may mend."""
        limits, into, taken = await self._limits_for(run), None, Taken()
        try:
            async with self._outward.of(run):
                into = await asyncio.to_thread(self.holdings.make_folder, run.uid, folder)
                problem = await collect(Pipe(self.api, run.pod, WAITER), folder, globs, limits, into)
                await asyncio.to_thread(self.holdings.flush, into)
                taken = Taken(str(into), problem)
        except OSError as error:
            raise UnavailableError(f"the agent cannot write to its state folder: {error.strerror}") from None
        except UnavailableError:
            raise
        except Exception as error:  # Even a fault of Berth's must end the run, or its pod would wait for days.
            taken = Taken("", str(error))
        finally:
            if into and not taken.path:
                await asyncio.to_thread(shutil.rmtree, into, ignore_errors=True)
        return taken

    async def forget(self, uid: str) -> None:
        self.found.pop(uid, None)
        await asyncio.to_thread(self.holdings.drop_record, uid)
        if not self.keeper.holds(uid):
            await asyncio.to_thread(self.holdings.remove_files, uid)

    async def _limits_for(self, run: Run) -> ArchiveLimits:
        """A pod's files must get out even while the store is away."""
        if self._limits is None:
            with contextlib.suppress(TimeoutError, InputError, UnavailableError):
                async with asyncio.timeout(_DESCRIBE_SECONDS):
                    self._limits = await self.keeper.transfer(run.uid, RunFiles(run.job_id)).limits()
        if self._limits is None:
            disk = await asyncio.to_thread(shutil.disk_usage, self._state_dir)
            return ArchiveLimits(max_entries=_ENTRIES_UNTIL_TOLD, max_bytes=disk.free)
        return self._limits
