"""What arrives from the other end of a tunnel, from a client or from a browser. No socket is opened."""

import asyncio
import contextlib
import functools
from types import SimpleNamespace

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from berth_api.v1 import tunnel_pb2 as pb
from berth_api.v1.submit_pb2 import ListJobsResponse, ReadLogsRequest
from berth_console.pages.jobs.search import filters_in, request_for
from berth_console.pages.logs.rows import Piece, Place, Splitter
from berth_console.pages.logs.search import Search
from berth_core.errors import InputError, RefusedError
from berth_core.syntax.name_patterns import NamePattern
from berth_runtime.config import mesh_settings
from berth_runtime.config.schema import Config
from berth_runtime.errors import CallError
from berth_runtime.rpc.issuing import issue_for_cluster
from berth_submit.api import watch
from berth_submit.api.logs import LogReader
from berth_submit.tunnels import servicer
from berth_submit.tunnels.gateway import Gateway
from berth_submit.views import read_page_token
from tests.fuzz.target import as_text, each_of, target

_KEY = ec.derive_private_key(1, ec.SECP256R1())
_PUBLIC_KEY = _KEY.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
_CERTIFICATE = SimpleNamespace(public_key=_KEY.public_key)
_SETTINGS = '{"pools": [{"name": "a", "plugins": {}}], "defaultPool": "a", "reservationSeconds": 5}'


def _returning(value):
    async def call(*_):
        return value

    return call


@contextlib.contextmanager
def _refused_with_a_status():
    try:
        yield
    except (CallError, RefusedError) as error:
        raise InputError(str(error)) from None


async def _take_frame(kind, data):
    read = functools.partial(servicer._read, SimpleNamespace(read=_returning(data)))
    match kind:
        case b"E":
            request = await read(pb.EnrolRequest)
            issue_for_cluster(request.cluster, request.public_key)
        case b"L":
            request = await read(pb.KeepLaneRequest)
            if request.HasField("hello"):
                servicer._check_signature(request.hello, b"challenge", _CERTIFICATE)
            issue_for_cluster("edge", request.renewal_key)
        case b"C":
            await read(pb.CarryRequest)
        case b"W":
            mesh_settings.read(Config(), as_text(data))
        case _:
            reader = asyncio.StreamReader(limit=1024)
            reader.feed_data(data)
            reader.feed_eof()
            await Gateway(None, None)._read_target(reader, None)


@target(
    [
        b"E" + pb.EnrolRequest(cluster="edge", public_key=_PUBLIC_KEY).SerializeToString(),
        b"L" + pb.KeepLaneRequest(renewal_key=_PUBLIC_KEY).SerializeToString(),
        b"L" + pb.KeepLaneRequest(hello={"lane": 1, "signature": b"0\6\2\1\1\2\1\1"}).SerializeToString(),
        b"C" + pb.CarryRequest(data=b"bytes").SerializeToString(),
        f"W{_SETTINGS}",
        "GCONNECT lane1.edge.invalid:443 HTTP/1.1\r\nHost: a\r\n\r\n",
    ],
    "libs/berth_runtime/config/mesh_settings.py",
)
def tunnel_frames(data):
    """The first byte says which: an enrolment, a lane's message, carried bytes, a welcome or a gateway's request."""
    with _refused_with_a_status():
        asyncio.run(_take_frame(data[:1], data[1:]))


@target(["12", "3.4096", "0.2.77"], "services/berth_submit/api/watch.py")
def cursors(data):
    def of_a_watch(text):
        with _refused_with_a_status():
            place = watch._resume(text, 10**6)
        assert watch._resume(place.cursor, 10**6) == place

    def of_a_log(text):
        reader = LogReader.__new__(LogReader)
        reader._request = ReadLogsRequest(cursor=text)
        assert all(0 <= number < 2**63 for number in reader._numbers(text, 3))

    if place := Place.parse(as_text(data)):
        assert Place.parse(str(place)) == place
    each_of(as_text(data), read_page_token, of_a_watch, of_a_log)


@target(
    ["error\nan \x1b[31mError\x1b[0m\nnext\n", "#12\n10%\r50%\r\n\x1b]0;title\x07é", "a[1]\na[1]"],
    "services/berth_console/pages/*/search.py",
)
def console_searches(data):
    """The text to find among jobs and in a log, and then the log."""
    first, _, log = data.partition(b"\n")
    text, half = as_text(first), len(log) // 2
    pieces = [Piece(Place(1, 0), log[:half]), Piece(Place(1, half), log[half:])]

    async def stream():
        for piece in pieces:
            yield piece

    async def search():
        request = await request_for(SimpleNamespace(call=_returning(ListJobsResponse())), filters_in({"q": text}))
        if request.name and not set(text) & set("*?"):
            assert NamePattern(request.name).matches(f"a{text}z")
        if text:
            await Search(text, Place(1, 0)).read(stream())

    asyncio.run(search())
    splitter = Splitter()
    offsets = [row.offset for piece in pieces for row in splitter.add(piece)]
    assert offsets == sorted(offsets)
