"""Sessions at rest, and the rules about addresses."""

import asyncio

import pytest
from aiohttp.test_utils import TestClient, TestServer, make_mocked_request

from berth import BerthError
from berth._sign_in.console_link import check_url
from berth_console.door.guard import own_path
from berth_console.door.sessions import Sessions
from berth_console.door.vault import Vault
from berth_console.main import with_door
from berth_console.submits import Submits
from berth_core.errors import InputError
from berth_runtime.config.schema import Config
from berth_runtime.rpc.console_address import check_console_address, console_url
from tests.support.ports import free_addresses


def test_a_record_outlasts_the_process_and_only_its_handle_opens_it(tmp_path):
    handle = Vault(tmp_path, 60).add("ada", {"token": "berth-secret"})
    (file,) = tmp_path.iterdir()
    assert not [word for word in ("berth-secret", handle[16:]) if word in file.name + file.read_text()]
    vault = Vault(tmp_path, 60)
    assert not any(map(vault.read, ("", "../name", file.name, file.name[:59], handle + "\n", "\udce9" * 59)))
    assert vault.take(handle) == {"token": "berth-secret"}
    vault.replace(handle, {"token": "refreshed"})
    assert vault.read(handle) is None


def test_a_record_ends_in_time_even_if_it_is_rewritten(tmp_path):
    handle = Vault(tmp_path, -1).add("ada", {"token": "a"})
    (vault := Vault(tmp_path, 60)).replace(handle, {"token": "b"})
    assert vault.read(handle) is None
    vault.add("bo", {})
    assert len(list(tmp_path.iterdir())) == 1


def test_records_are_bounded_and_one_owner_displaces_only_their_own(tmp_path):
    vault = Vault(tmp_path, 60, most=5, most_each=2)
    kept = vault.add("ada", {"token": "a"})
    many = [vault.add("bo", {"token": "b"}) for _ in range(9)]
    assert [bool(vault.read(each)) for each in (kept, *many)] == [True, *[False] * 7, True, True]
    for number in range(9):
        vault.add(str(number), {})
    assert len(list(tmp_path.iterdir())) == 5


def test_signing_in_leads_only_to_the_consoles_own_pages():
    assert own_path("/jobs?name=a%20b&state=failed") == "/jobs?name=a%20b&state=failed"
    for wanted in (None, "//a.example", "/\\a.example", "/\t/a.example", "https://a.example", "/a\r\nb", "/sign-out"):
        assert own_path(wanted) == "/jobs"


def test_with_submit_down_a_page_waits_and_the_session_is_kept(tmp_path):
    async def check():
        submits = Submits(Config.model_validate({"services": {"submit": free_addresses(2)}}))
        sessions, other = (Sessions(tmp_path / name, submits, "") for name in "ab")
        name = sessions.cookie(request := make_mocked_request("GET", "/", {"Host": "localhost"}))
        assert name != other.cookie(request)
        handle = sessions.vault.add("ada", {"token": "a", "team": ""})
        async with TestClient(TestServer(with_door(sessions)), cookies={name: handle}) as client:
            for path in ("/jobs", "/sign-in"):
                reply = await client.get(path, allow_redirects=False)
                assert (reply.status, "data-retry" in await reply.text()) == (503, True)
        assert sessions.vault.read(handle)
        await submits.close()

    asyncio.run(check())


def test_off_loopback_the_console_needs_a_name_and_encryption():
    def check(**settings):
        check_console_address(Config.model_validate(settings), "0.0.0.0:7480", "here")

    check(consoleUrl="https://a.example")
    check(consoleUrl="http://a.example", allowUnencryptedOffLoopback=True)
    with pytest.raises(InputError, match='Set "consoleUrl"'):
        check()
    with pytest.raises(InputError, match="unencrypted"):
        check(consoleUrl="http://a.example")
    with pytest.raises(ValueError, match="no path"):
        check(consoleUrl="https://a.example/berth")
    assert console_url(Config.model_validate({"consoleUrl": "https://A.example:443/"})) == "https://a.example"
    assert console_url(Config()) == ""


@pytest.mark.parametrize(
    ("url", "here", "words"),
    [("", True, "names no console"), ("http://a.example", True, "no TLS"), ("http://[::1]:7480", False, "own machine")],
)
def test_a_credential_goes_only_over_https_or_to_the_meshs_own_loopback(url, here, words):
    with pytest.raises(BerthError, match=words):
        check_url(url, mesh_is_here=here)


def answer(tmp_path, path, url="", **request):
    """Return the status and text of the answer to a form, from a console whose Submit is down."""

    async def send():
        submits = Submits(Config.model_validate({"services": {"submit": free_addresses(1)}}))
        async with TestClient(TestServer(with_door(Sessions(tmp_path, submits, url)))) as client:
            reply = await client.post(path, allow_redirects=False, **request)
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
            found = reply.status, await reply.text()
        await submits.close()
        return found

    return asyncio.run(send())


HERE = {"Host": "localhost", "Origin": "http://localhost"}


def test_a_form_that_finds_submit_down_is_not_sent_again_by_itself(tmp_path):
    status, text = answer(tmp_path, "/sign-in", data={"token": "a"}, headers=HERE)
    assert (status, "data-retry" in text, "may or may not have been made" in text) == (503, False, True)


def test_a_form_that_is_too_large_gets_a_page_with_the_limit(tmp_path):
    status, text = answer(tmp_path, "/sign-in", data={"token": "a" * 2**20}, headers=HERE)
    assert (status, "may hold 1 MiB" in text) == (413, True)


def test_behind_a_tls_proxy_changes_come_only_from_https_and_an_altered_host_is_named(tmp_path):
    def sign_out(host, origin):
        return answer(tmp_path, "/sign-out", "https://a.example:7480", headers={"Host": host, "Origin": origin})

    assert sign_out("a.example:7480", "https://a.example:7480")[0] == 303
    assert sign_out("localhost:7480", "http://localhost:7480")[0] == 303
    assert sign_out("a.example:7480", "http://a.example:7480")[0] == 403
    for altered in ("a.example", "127.0.0.1:7480"):
        status, text = sign_out(altered, "https://a.example:7480")
        assert (status, "alters the Host header" in text) == (403, True)
