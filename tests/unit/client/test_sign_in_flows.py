"""Answers that the real provider of the mesh's tests cannot be made to give."""

from types import SimpleNamespace

import jwt
import pytest

import berth
from berth._sign_in import flows, provider
from berth._sign_in.kept import SignIn

SIGN_IN = SignIn("mesh:1", issuer="https://provider.invalid", client_id="berth")
OFFER = {"verification_uri": "https://provider.invalid/d", "user_code": "A", "device_code": "d", "expires_in": 60}


def tokens(**claims):
    usual = {"iss": SIGN_IN.issuer, "aud": "berth", "iat": 0, "exp": 300, "nonce": "n"}
    return {"id_token": jwt.encode(usual | claims, None, "none")}


@pytest.fixture
def poll(monkeypatch):
    """Run the device flow on a clock that only its pauses move, and return those."""
    pauses = []
    monkeypatch.setattr(flows, "time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses)))

    def poll(*replies):
        replies = iter(replies)

        def post(*_, **__):
            if isinstance(reply := next(replies), str):
                raise berth.UnavailableError("") if reply == "down" else provider.RefusalError({"error": reply})
            return reply

        monkeypatch.setattr(provider, "post", post)
        return flows.Flow(SIGN_IN, ["openid"], print).by_device(""), pauses

    return poll


def test_the_device_flow_keeps_the_interval_slows_down_and_outlasts_an_outage(poll):
    sign_in, pauses = poll(OFFER | {"interval": 2}, "authorization_pending", "slow_down", "down", tokens())
    assert (sign_in.id_token, pauses) == (tokens()["id_token"], [2, 2, 7, 14])


@pytest.mark.parametrize("replies", [["expired_token"], ["authorization_pending"] * 12])
def test_a_device_code_that_expires_ends_the_sign_in(poll, replies):
    with pytest.raises(berth.AccessDeniedError, match="not finished in time"):
        poll(OFFER, *replies)


def test_a_client_that_may_not_use_the_device_flow_is_left_the_other(poll):
    assert poll("unauthorized_client") == (None, [])


@pytest.mark.parametrize("wrong", [{"nonce": "other"}, {"aud": "other"}, {"iss": "other"}, {"exp": None}])
def test_an_id_token_for_something_else_is_not_taken(wrong):
    assert provider.with_tokens(SIGN_IN, tokens(), "n").id_token
    with pytest.raises(berth.AccessDeniedError, match="ID token"):
        provider.with_tokens(SIGN_IN, tokens(**wrong), "n")


@pytest.mark.parametrize("address", ["http://provider.invalid/token", "file:///token", "http://["])
def test_an_endpoint_without_https_is_refused_off_loopback(monkeypatch, address):
    monkeypatch.setattr(provider, "_call", lambda *_: {"issuer": SIGN_IN.issuer, "token_endpoint": address})
    with pytest.raises(berth.AccessDeniedError, match="neither https nor on loopback"):
        provider.discover(SIGN_IN)
