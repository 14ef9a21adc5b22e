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
from tests.support.copies import free_addresses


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
