"""One contract for the folder and for a real S3 server, and what each says when it cannot be used."""

import asyncio
import http.server
import os
import random
import shutil
import socket
import stat
import subprocess
import sys
import threading

import pytest

from berth_core.errors import InputError, NotFoundError, UnavailableError
from berth_runtime.blobs.interface import StoreFullError
from berth_runtime.blobs.open import open_blobs
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config
from berth_runtime.state_dir import StateDir
from tests.support.s3 import shared_s3


@pytest.fixture(autouse=True)
def no_aws_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def opened(tmp_path):
    return lambda store: open_blobs(Config.model_validate({"store": store}), StateDir(tmp_path))


@pytest.fixture(params=["folder", "bucket"])
def blobs(request, opened):
    return opened(shared_s3().new_store() if request.param == "bucket" else {"keepFree": 0})


def problems(blobs):
    """Return what each kind of call says."""
    said = []
    for call in (lambda: blobs.put("a", b"1"), lambda: blobs.get("a"), lambda: blobs.delete(["a"])):
        with pytest.raises(UnavailableError) as raised:
            asyncio.run(call())
        said.append(str(raised.value))
    return said


def test_blobs_behave_as_a_dictionary_of_bytes(blobs):
    async def scenario():
        rng, model = random.Random(1), {}
        keys = ["top", "a/b", "a/c.d", "deep/er/still/x-1_2"]
        for _ in range(150):
            key, step = rng.choice(keys), rng.random()
            if step < 0.3:
                model[key] = rng.randbytes(rng.choice([0, 1, 10, 10, 5000]))
                await blobs.put(key, model[key])
            elif step < 0.4:
                gone = rng.sample(keys, rng.randrange(3))
                await blobs.delete(iter(gone))
                model = {key: data for key, data in model.items() if key not in gone}
            else:
                offset, length = rng.choice([0, 0, 1, 10, 6000]), rng.choice([None, 0, 3, 2**40])
                if key in model:
                    assert await blobs.get(key, offset, length) == model[key][offset:][:length]
                else:
                    with pytest.raises(NotFoundError):
                        await blobs.get(key, offset, length)

    asyncio.run(scenario())


def test_a_blob_that_is_being_replaced_is_read_whole(blobs):
    async def scenario():
        versions = [bytes([n]) * 2**21 for n in range(4)]
        await blobs.put("k", versions[0])
        calls = [call for version in versions for call in (blobs.put("k", version), blobs.get("k"))]
        assert all(data in versions for data in (await asyncio.gather(*calls))[1::2])

    asyncio.run(scenario())


def test_more_keys_than_one_request_takes_are_deleted(blobs):
    asyncio.run(blobs.put("k1100", b"1"))
    asyncio.run(blobs.delete(f"k{n}" for n in range(1200)))
    with pytest.raises(NotFoundError):
        asyncio.run(blobs.get("k1100"))


@pytest.mark.parametrize("key", ["", "/a", "../a", "a/../b", "a//b", ".drafts/a", "a b", "a\n"])
def test_what_is_not_a_key_is_refused(blobs, key):
    with pytest.raises(ValueError, match="not a key"):
        asyncio.run(blobs.put(key, b""))


def test_a_folder_is_private_and_loses_the_drafts_of_killed_processes(opened, tmp_path):
    asyncio.run(opened({"keepFree": 0}).put("a/b", b"1"))
    modes = [stat.S_IMODE((tmp_path / path).stat().st_mode) for path in ("store", "store/a", "store/a/b")]
    assert modes == [0o700, 0o700, 0o600]
    old, recent = tmp_path / "store/.drafts/old", tmp_path / "store/.drafts/recent"
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    asyncio.run(opened({"keepFree": 0}).put("c", b"1"))
    assert list(old.parent.iterdir()) == [recent]


def test_a_folder_that_is_full_can_still_be_read_and_emptied(opened, tmp_path):
    asyncio.run(opened({"keepFree": 0}).put("a", b"1"))
    full = opened({"keepFree": shutil.disk_usage(tmp_path).total})
    with pytest.raises(StoreFullError, match="keepFree"):
        asyncio.run(full.put("b", b"1"))
    assert asyncio.run(full.get("a")) == b"1"
    asyncio.run(full.delete(["a"]))
    assert [path for path in (tmp_path / "store").rglob("*") if path.is_file()] == []


def test_a_folder_that_cannot_be_used_is_named(opened, tmp_path):
    (tmp_path / "store").touch()
    assert all(f"{tmp_path / 'store'} cannot be used" in problem for problem in problems(opened({})))


def test_a_bucket_that_does_not_exist_is_not_taken_for_an_empty_one(opened):
    blobs = opened(shared_s3().new_store() | {"bucket": "s3://absent"})
    with pytest.raises(UnavailableError, match="there is no such bucket"):
        asyncio.run(blobs.get("a"))


def test_a_wrong_key_is_reported_without_showing_it_and_a_mended_one_needs_no_restart(opened, tmp_path):
    server, file = shared_s3(), tmp_path / "key"
    blobs = opened(server.new_store() | {"credentialsFile": file})
    assert all("cannot read store.credentialsFile" in problem for problem in problems(blobs))
    for content, cause in [
        (f"[default]\naws_access_key_id = {server.key_id}\naws_secret_access_key = hush", "does not accept the key"),
        ("[default]\naws_access_key_id = hush\naws_secret_access_key = hush", "does not accept the key"),
        ("aws_secret_access_key = hush", "holds no key"),
        ("[default]\naws_access_key_id = hush\n  more\naws_secret_access_key = hush", "holds no key"),
    ]:
        file.write_text(content)
        for problem in problems(blobs):
            assert cause in problem
            assert "hush" not in problem
            assert server.key_id not in problem
    saved = server.credentials_file.read_text().replace("default", "mine").replace("\n", "\r\n")
    file.write_bytes(saved.encode("utf-8-sig"))
    asyncio.run(blobs.put("a", b"1"))
    assert asyncio.run(blobs.get("a")) == b"1"


def test_the_usual_variables_stand_in_for_the_keys_of_the_file(opened, monkeypatch):
    server = shared_s3()
    store = server.new_store()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", server.key_id)
    blobs = opened({"bucket": store["bucket"]})
    assert all("there is no key" in problem for problem in problems(blobs))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", server.secret)
    asyncio.run(blobs.put("a/b", b"1"))
    assert server.objects(store).get("a/b").bytes() == b"1"


def test_a_server_that_is_down_is_out_of_reach(opened):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        blobs = opened(shared_s3().new_store() | {"endpoint": f"http://127.0.0.1:{unheard.getsockname()[1]}"})
        with pytest.raises(UnavailableError, match="cannot be reached"):
            asyncio.run(blobs.get("a"))


@pytest.mark.parametrize(
    ("status", "code", "error", "text"),
    [
        (403, "QuotaExceeded", StoreFullError, "the store is full"),
        (507, "XMinioStorageFull", StoreFullError, "the store is full"),
        (404, "", UnavailableError, "answered 404"),
    ],
)
def test_the_refusals_of_other_servers_read_clearly(opened, status, code, error, text):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"<Error><Code>{code}</Code></Error>".encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            blobs = opened(shared_s3().new_store() | {"endpoint": f"http://127.0.0.1:{server.server_port}"})
            with pytest.raises(error, match=text):
                asyncio.run(blobs.put("a", b"1"))
        finally:
            server.shutdown()


def test_a_folder_store_does_not_load_the_library_for_s3():
    check = "import sys, berth_submit.main, berth_runtime.blobs.open; sys.exit('obstore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize(
    ("section", "advice"),
    [
        ("{folder: 's3://b/x'}", "bucket: s3://"),
        ("{bucket: 's3://id:hush@bucket'}", "s3://BUCKET"),
        ("{bucket: 's3://bucket/../x'}", "s3://BUCKET"),
        ("{bucket: 's3://bucket', endpoint: 'https://id:hush@host'}", "credentialsFile"),
        ("{bucket: 's3://bucket', endpoint: 'host:9000'}", "https://HOST"),
        ("{bucket: 's3://bucket', folder: here}", "a folder or a bucket"),
        ("{endpoint: 'https://host'}", "add bucket"),
        ("{quotaPerUser: 10GB}", "did you mean 10Gi"),
    ],
)
def test_a_mistake_in_the_settings_is_explained(tmp_path, section, advice):
    (tmp_path / "berth.yaml").write_text(f"store: {section}")
    with pytest.raises(InputError, match=advice) as raised:
        load_config(tmp_path / "berth.yaml")
    assert "hush" not in str(raised.value).replace(str(tmp_path), "")
