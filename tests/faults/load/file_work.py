"""Real jobs with uploads, inputs, checkpoints and results, and a client that fetches what they leave."""

import asyncio
import hashlib
import itertools
import random
import re
import stat

from berth_api.v1 import files_pb2, submit_pb2
from tests.faults.load import host_work

_CHUNK_BYTES = 2**19
# The rule on checkpoints judges whether a run was right to start without the latest.
_NO_CHECKPOINT = re.compile(rb"\Aberth: the store has no checkpoint from run .*\n")
_AWAY_SECONDS = 60  # A log that is not yet stored cannot be read while its worker is away, but it must come.
_SIZES = [100, 2000, 2000, 30_000, 30_000, _CHUNK_BYTES + 1000]

# A run notes the digests of what it finds. Its result and its log are its id, and then its upload.
_SCRIPT = r"""
digest() { local sum; sum=$(tail -n "+$2" "$1" | sha256sum); echo "${sum%% *}"; }
full() { note end failed; exit 1; }
note start
upload=$(digest data 1) input= checkpoint= status=0
[ -d inputs ] && input="$(head -n 1 inputs/earlier/out/result) $(digest inputs/earlier/out/result 2)"
if [ -n "$BERTH_CHECKPOINT_DIR" ]; then
  [ -e "$BERTH_CHECKPOINT_DIR/by" ] && read -r checkpoint < "$BERTH_CHECKPOINT_DIR/by" || status=1
  echo "$BERTH_RUN_ID" > "$BERTH_CHECKPOINT_DIR/by.new" && mv "$BERTH_CHECKPOINT_DIR"/by{.new,} || full
fi
mkdir -p out
{ echo "$BERTH_RUN_ID"; cat data; } | tee out/result || full
sleep "$1" & wait $! || { note end cancelled; exit 143; }
saw=",\"saw\":{\"upload\":\"$upload\",\"input\":\"$input\",\"checkpoint\":\"$checkpoint\"}"
if [ "$status" = 0 ]; then note end completed "$saw"; else note end failed "$saw"; fi
exit "$status"
"""


async def run(traffic, fleet, seed, going, name):
    plan, earlier = random.Random(f"{seed}/files/{name}"), {}
    for wave in itertools.count():
        orders = await _orders(traffic, plan, f"{name}{wave}", fleet.host_journal)
        ids = await traffic.submit(f"{name}{wave}", orders, user=host_work.USER)
        await _read_logs(traffic, earlier)  # By now the store has most of them, and their workers need not.
        states = await traffic.read_until_final(ids)
        earlier = {job_id: {} for job_id in ids if states.get(job_id) == "succeeded"}
        for job_id, fetched in earlier.items():
            fetched["results"] = await _download(traffic, job_id)
        if not going():
            break
    await _read_logs(traffic, earlier)


async def _orders(traffic, plan, request_id, journal):
    """A job, one that takes its results as an input, and one that fails until it finds its checkpoint."""
    orders, contents = [], [plan.randbytes(plan.choice(_SIZES) // 2).hex().encode() for _ in range(3)]
    uploads = await asyncio.gather(*(_upload(traffic, data) for data in contents))  # Together, they share writes.
    for position, data in enumerate(contents):
        arguments = [str(plan.choice([0.05, 0.3]))]
        entry, message = job = host_work.order(f"{request_id}-j{position}", _SCRIPT, arguments, journal, position // 2)
        message.template.upload = uploads[position]
        message.template.keep.append("out")
        message.template.checkpoint = position == 2
        entry["files"] = {"upload": _digest(data), "checkpoint": message.template.checkpoint}
        if position == 1:
            entry["files"]["input"] = message.inputs["earlier"] = orders[0].entry["name"]
            entry["after"] = [("success", [orders[0].entry["name"]])]
        orders.append(job)
    return orders


async def _upload(traffic, data):
    pieces = [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]
    file = {"paths": [b"data"], "modes": [stat.S_IFREG | 0o644], "sizes": [len(data)], "modify_times": [10**18]}
    chunks = {"chunk_digests": map(_digest, pieces), "chunk_sizes": map(len, pieces)}
    index = files_pb2.ArchiveIndex(targets=[b""], **file, **chunks).SerializeToString()
    archive = files_pb2.Archive(index_digests=[_digest(index)]).SerializeToString()
    requests = [files_pb2.WriteChunkRequest(digest=_digest(chunk), data=chunk) for chunk in (*pieces, index, archive)]
    await asyncio.gather(*(traffic.call("WriteChunk", request, user=host_work.USER) for request in requests))
    await traffic.call("FinishUpload", files_pb2.FinishUploadRequest(digest=_digest(archive)), user=host_work.USER)
    return _digest(archive)


async def _download(traffic, job_id):
    async def read(digest):
        return (await traffic.call("ReadChunk", files_pb2.ReadChunkRequest(job_id=job_id, digest=digest))).data

    (results,) = (await traffic.call("ListResults", files_pb2.ListResultsRequest(id=job_id))).results
    if not results.digest:
        return results.problem
    index = files_pb2.ArchiveIndex()
    for digest in files_pb2.Archive.FromString(await read(results.digest)).index_digests:
        index.MergeFromString(await read(digest))
    return _described(b"".join([await read(digest) for digest in index.chunk_digests]))


async def _read_logs(traffic, jobs):
    for job_id, fetched in jobs.items():
        async for _ in traffic.polls(_AWAY_SECONDS):
            pieces = await traffic.call("ReadLogs", submit_pb2.ReadLogsRequest(id=job_id))
            if not (pieces and pieces[-1].problem):
                break
        last = max((piece.run for piece in pieces), default=0)
        log = b"".join(piece.data for piece in pieces if piece.run == last)
        fetched["log"] = _described(_NO_CHECKPOINT.sub(b"", log))
        traffic.downloads[job_id] = fetched


def _described(content):
    """Return the first line, which names a run, and the digest of the rest."""
    first, _, rest = content.partition(b"\n")
    return f"{first[:200].decode(errors='replace')} {_digest(rest)}"


def _digest(data):
    return hashlib.sha256(data).hexdigest()
