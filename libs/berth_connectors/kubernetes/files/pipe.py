"""Runs a script in one of a pod's file containers, and checks every byte that goes in or comes out."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.exec import STDERR, Exec, exec_in
from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.pods.file_containers import CONTROL, ROOT
from berth_core.errors import UnavailableError

_SILENCE_SECONDS = 120.0
_SIGNAL_SECONDS = 20.0
_PIECE_BYTES = 2**20
_ERROR_BYTES = 300
# Exec can drop the end of a command's output and report success. So the output ends with a trailer, and the command
# stays until that has been read. Its input has a stated length, which spares it the need for an end.
_FRAME = f"""cd {ROOT}; d=$(mktemp -d {ROOT}/{CONTROL}/XXXXXX) && mkfifo $d/in $d/out || exit
sha256sum <$d/in >$d/in.sum & sha256sum <$d/out >$d/out.sum &
head -c $2 | tee $d/in | {{ (eval "$1"); echo $? >$d/code; cat >/dev/null; }} | tee $d/out
wait
printf '%.64s%.64s%3d%s' "$(cat $d/in.sum)" "$(cat $d/out.sum)" "$(cat $d/code)" $3
rm -r $d; read -t 60 _ || true"""
_TRAILER_BYTES = 64 + 64 + 3 + 32

Sink = Callable[[bytes], Awaitable[None]]


class Feed(NamedTuple):
    size: int
    pieces: AsyncGenerator[bytes, None]


class Pipe(NamedTuple):
    api: Api
    pod: Pod
    container: str

    async def run(self, script: str, feed: Feed | None = None, sink: Sink | None = None) -> str:
        """Return why the script failed, or nothing. Raise UnavailableError if anything was lost on the way."""
        end, sent = secrets.token_hex(16), hashlib.sha256()
        command = ["sh", "-c", _FRAME, self.container, script, str(feed.size if feed else 0), end]
        async with _patience(_SILENCE_SECONDS) as timeout:

            def note_progress() -> None:
                if not timeout.expired():
                    timeout.reschedule(asyncio.get_running_loop().time() + _SILENCE_SECONDS)

            async def write(process: Exec) -> None:
                if feed:
                    async with contextlib.aclosing(feed.pieces) as pieces:
                        async for piece in pieces:
                            await asyncio.to_thread(sent.update, piece)
                            await process.write(piece)
                            note_progress()

            async with exec_in(self.api, self.pod, self.container, command, stdin=True) as process:
                writing = asyncio.create_task(write(process))
                reading = asyncio.create_task(_read(process, end.encode(), sink, note_progress))
                try:
                    for task in asyncio.as_completed([writing, reading]):
                        await task
                finally:
                    writing.cancel()
                    reading.cancel()
                    await asyncio.gather(writing, reading, return_exceptions=True)
        arrived, problem = reading.result()
        if arrived != sent.hexdigest().encode():
            raise UnavailableError("what was sent did not reach the pod whole")
        return problem

    async def tell(self, word: str) -> None:
        """On "done" the container exits, and on any other word its deadline begins again."""
        script = f"cd {ROOT}/{CONTROL}; [ -p $0 ] && echo $1 1<>$0"
        async with (
            _patience(_SIGNAL_SECONDS),
            exec_in(self.api, self.pod, self.container, ["sh", "-c", script, self.container, word]) as process,
        ):
            async for _ in process.output():
                pass


async def _read(process: Exec, end: bytes, sink: Sink | None, note_progress: Callable[[], None]) -> tuple[bytes, str]:
    """Return the digest of what the script was given, and why it failed."""
    received, held, errors, trailer = hashlib.sha256(), bytearray(), b"", b""
    async for channel, data in process.output():
        note_progress()
        if channel == STDERR:
            errors = (errors + data)[:_ERROR_BYTES]
            continue
        held += data
        is_last = not trailer and held.endswith(end)
        if is_last or len(held) > _PIECE_BYTES:
            piece = bytes(held[:-_TRAILER_BYTES])
            del held[:-_TRAILER_BYTES]
            await asyncio.to_thread(received.update, piece)
            if sink:
                await sink(piece)
        if is_last:
            trailer = bytes(held)
            await process.write(b"\n")
    words = "".join(filter(str.isprintable, errors.decode(errors="replace").strip().partition("\n")[0]))
    if trailer[64:128] != received.hexdigest().encode():
        raise UnavailableError(f"what the pod sent did not arrive whole{f' ({words})' if words else ''}")
    return trailer[:64], "" if trailer[128:131] == b"  0" else words or "a command failed in the pod"


@contextlib.asynccontextmanager
async def _patience(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as timeout:
            yield timeout
    except TimeoutError:
        raise UnavailableError(f"the pod did not answer for {seconds:g} s") from None
