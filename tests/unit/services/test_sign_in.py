"""Submit's checks of ID tokens, with a provider's two documents on loopback and tokens that the tests sign."""

import asyncio
import contextlib
import contextvars
import json
import random
import ssl
import subprocess
import sys
import time

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from berth._cert_set import make_set
from berth_api.v1.status_pb2 import VERDICT_FAULT, VERDICT_OK, VERDICT_WARNING
from berth_core.errors import InputError, UnavailableError
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config
from berth_runtime.errors import CallError, OverloadError
from berth_runtime.rpc.identity import act_for, caller, checked_name, choose_team
from berth_submit.sign_in import id_tokens, people, provider

KEYS = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("first", "second")}
MEMBERS = {
    "teams": {"vision": {"groups": ["cv"]}, "speech": {"groups": "asr", "people": ["Bo@example.org", "sub:17"]}},
    "administrators": {"groups": ["ops"]},
}


def published(name, key=None, algorithm="ES256"):
    return jwt.get_algorithm_by_name(algorithm).to_jwk((key or KEYS[name]).public_key(), as_dict=True) | {"kid": name}


class World:
    def __init__(self):
        self.keys, self.document, self.fetches = [published("first")], {}, 0
        self.status, self.answering = 200, asyncio.Event()
        self.answering.set()

    async def answer(self, request):
        self.fetches += request.path != "/keys"
        await self.answering.wait()
        usual = {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/keys"}
        document = {"keys": self.keys} if request.path == "/keys" else usual | self.document
        return web.json_response(document, status=self.status)

    def configure(self, **members):
        oidc = {"issuer": self.issuer, "clientId": "berth"} | self.oidc
        self.config = Config.model_validate({"oidc": oidc} | members)

    def token(self, kid="first", key=None, algorithm="ES256", **claims):
        usual = {"iss": self.issuer, "aud": "berth", "sub": "1", "exp": time.time() + 300, "groups": ["cv"]}
        claims = usual | {"email": "ada@example.org", "email_verified": True} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.PyJWS().encode(json.dumps(claims).encode(), key or KEYS[kid], algorithm, kid and {"kid": kid})

    async def who(self, **claims):
        return await self.people.authenticate(self.token(**claims))

    async def refusal(self, token):
        with pytest.raises(CallError) as caught:
            await self.people.authenticate(token)
        return f"{caught.value.reason} {caught.value}"


@contextlib.asynccontextmanager
async def serving(tls=None, **oidc):
    world = World()
    runner = web.ServerRunner(web.Server(world.answer), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    world.issuer, world.oidc = f"http{'s' * bool(tls)}://127.0.0.1:{runner.addresses[0][1]}", oidc
    world.configure(**MEMBERS)
    world.people = people.People(world.config.oidc, lambda: world.config)
    fetching = asyncio.create_task(world.people.provider.run())
    try:
        async with asyncio.timeout(60):
            yield world
    finally:
        fetching.cancel()
        await asyncio.wait([fetching])
        await runner.cleanup()


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(provider, "_REST_SECONDS", 0)

    def play(scene, **options):
        async def main():
            async with serving(**options) as world:
                await scene(world)

        asyncio.run(main())

    return play


def test_each_refusal_names_its_cause_and_costs_the_provider_nothing(play):
    async def scene(world):
        for claims, cause in (
            ({"exp": time.time() - 5}, "SIGN_IN_EXPIRED"),
            ({"iss": f"{world.issuer}/"}, "its issuer is"),
            ({"iss": world.issuer[:-1]}, "its issuer is"),
            ({"aud": "berth2"}, "its audience is"),
            ({"aud": ["other", "berth"], "azp": "other"}, 'issued to the client "other"'),
            ({"nbf": time.time() + 600}, "not valid yet"),
            ({"key": "k" * 32, "algorithm": "HS256"}, 'its algorithm is "HS256"'),
            *(({claim: None}, "missing") for claim in ("iss", "aud", "sub", "exp")),
            *(({"exp": end}, "malformed") for end in ("soon", float("nan"), 1e300)),
            ({"sub": "a\0b"}, "malformed"),
        ):
            assert cause in await world.refusal(world.token(**claims)), claims
        assert "unsigned" in await world.refusal(world.token().rpartition(".")[0] + ".")
        assert "damaged" in await world.refusal("eyJ.a.b")
        assert world.fetches == 0
        assert "its signature" in await world.refusal(world.token(key=KEYS["second"]))
        assert (await world.who(aud=["other", "berth"], azp="berth", nbf=time.time() + 20)).user == "vision"

    play(scene)


def test_the_providers_other_kinds_of_token_do_not_pass_for_an_id_token(play):
    async def scene(world):
        claims = jwt.decode(world.token(), options={"verify_signature": False})
        for kind in ("at+jwt", "application/AT+JWT", "logout+jwt"):
            assert "no ID token" in await world.refusal(jwt.encode(claims, KEYS["first"], "ES256", {"typ": kind}))
        assert "no ID token" in await world.refusal(world.token(events={}))

    play(scene)


def test_claims_of_any_type_are_taken_or_refused_and_never_a_fault(play):
    values = [None, True, 0, -1, 1e400, "", "x" * 300, "\ud800", "berth", [], [[]], [{}, 1], {}, {"groups": 1}]
    names = ["iss", "aud", "azp", "sub", "exp", "nbf", "iat", "email", "email_verified", "groups", "_claim_names"]

    async def scene(world):
        dice, taken = random.Random(1), 0
        for _ in range(300):
            try:
                who = await world.who(**{name: dice.choice(values) for name in dice.sample(names, 2)})
            except CallError as error:
                error.status()
                continue
            assert (who.user, who.admin, who.person.isprintable()) == ("vision", False, True)
            checked_name(who.limited_as, "a user's")
            taken += 1
        assert 0 < taken < 300

    play(scene)


def test_groups_and_names_lead_to_teams_in_the_configurations_order(play):
    async def scene(world):
        who = await world.who(groups=["asr", "cv"])
        assert (who.user, who.person, who.admin) == ("vision", "ada@example.org", False)
        assert who.sign_in.teams == ("vision", "speech")
        assert (await world.who(groups="asr")).user == "speech"
        assert (await world.who(groups=None, email="bo@Example.org")).user == "speech"
        assert (await world.who(groups=None, email=None, sub="17")).person == "sub:17"
        for claims, cause in (
            ({"groups": ["hr"]}, 'ada@example.org is in no team. Their groups are ["hr"].'),
            ({"groups": None}, 'no claim "groups"'),
            ({"groups": None, "_claim_names": {"groups": "src1"}}, "too many"),
            ({"groups": [], "email": "Bo@example.org", "email_verified": False}, "is verified"),
            ({"groups": [], "email": "Bo@example.org", "email_verified": None}, "is verified"),
            ({"groups": [], "email": "sub:17"}, "sub:1 is in no team"),
            ({"groups": [], "email": "SUB:17"}, "is in no team"),
        ):
            assert cause in await world.refusal(world.token(**claims)), claims
        assert (await world.who(email_verified=False)).person == "sub:1"

    play(scene)


def test_an_administrator_with_no_team_has_a_user_that_no_namesake_shares(play):
    async def scene(world):
        first, second = [await world.who(groups=["ops"], login="vision", sub=sub) for sub in "12"]
        assert (first.admin, first.person, first.sign_in.teams) == (True, "vision", ())
        assert len({first.user, second.user, "vision"}) == 3

    play(scene, nameClaim="login")


def test_a_person_chooses_only_among_their_teams_and_keeps_their_own_limits(play):
    def after(who, step, name):
        caller.set(who)
        step(name)
        return caller.get()

    async def scene(world):
        ada, colleague = await world.who(groups=["cv", "asr"]), await world.who(sub="2")
        chosen = contextvars.Context().run(after, ada, choose_team, "speech")
        assert (chosen.user, chosen.limited_as) == ("speech", ada.limited_as)
        assert colleague.limited_as != ada.limited_as
        with pytest.raises(CallError, match="Choose one of vision"):
            after(colleague, choose_team, "speech")
        acting = after(await world.who(groups=["ops"]), act_for, "speech")
        assert (acting.user, acting.limited_as, acting.admin, acting.person) == ("speech", "speech", False, ada.person)

    play(scene)


def test_a_stream_outlives_its_token_by_a_day_but_not_its_persons_rights(play, monkeypatch):
    async def scene(world):
        token = world.token()
        member, administrator = await world.people.authenticate(token), await world.who(groups=["cv", "ops"])
        now = time.time()
        monkeypatch.setattr(time, "time", lambda: now + 23 * 3600)
        assert "SIGN_IN_EXPIRED" in await world.refusal(token)
        world.configure(teams={"new": {"groups": "cv"}} | MEMBERS["teams"])
        member.sign_in.recheck(member)
        with pytest.raises(CallError, match="lost the rights"):
            administrator.sign_in.recheck(administrator)
        world.configure(teams={"new": {"groups": "cv"}})
        with pytest.raises(CallError, match="lost the rights"):
            member.sign_in.recheck(member)
        world.configure(**MEMBERS)
        monkeypatch.setattr(time, "time", lambda: now + 25 * 3600)
        with pytest.raises(CallError, match="expired 24 hours ago"):
            member.sign_in.recheck(member)

    play(scene)


def test_a_token_is_verified_once_and_only_so_many_are_kept(play, monkeypatch):
    verified = []
    monkeypatch.setattr(people, "verify", lambda token, *rest: verified.append(token) or id_tokens.verify(token, *rest))
    monkeypatch.setattr(people, "_MAX_VERIFIED", 2)

    async def scene(world):
        a, b, c = (world.token(sub=sub) for sub in "abc")
        for token in (a, a, b, a, c, b, a):
            await world.people.authenticate(token)
        assert (verified, world.fetches) == ([a, b, c, a], 1)

    play(scene)


def test_a_withdrawn_key_stops_working_though_no_token_shows_a_new_one(play, monkeypatch):
    monkeypatch.setattr(provider, "_RENEW_SECONDS", 0.01)

    async def scene(world):
        await world.people.authenticate(token := world.token())
        world.keys = [published("second")]
        with pytest.raises(CallError, match="its signature"):  # noqa: PT012
            while True:
                await world.people.authenticate(token)
                await asyncio.sleep(0.01)

    play(scene)


def test_keys_of_each_kind_work_among_keys_that_are_of_no_use(play):
    keys = {"PS256": rsa.generate_private_key(65537, 2048), "EdDSA": ed25519.Ed25519PrivateKey.generate()}

    async def scene(world):
        useless = [7, {"kty": "oct", "k": "AAAA"}, {"kty": "RSA", "n": 5}, published("second") | {"use": "enc"}]
        world.keys = [*useless, *(published(name, key, name) for name, key in keys.items())]
        for name, key in keys.items():
            assert await world.who(kid=name, key=key, algorithm=name)
            assert await world.who(kid=None, key=key, algorithm=name)
        assert "its signature" in await world.refusal(world.token("second"))

    play(scene)


def test_a_provider_that_hangs_or_fails_holds_up_only_unknown_keys_which_share_their_fetches(play):
    async def scene(world):
        await world.who()
        world.answering.clear()
        unknown = world.token("second")
        flood = asyncio.gather(*(world.people.authenticate(unknown) for _ in range(300)), return_exceptions=True)
        while world.fetches < 2:
            await asyncio.sleep(0.01)
        assert await world.who(sub="new")
        assert not flood.done()
        world.status = 503
        world.answering.set()
        errors = await flood
        assert {type(error) for error in errors} == {UnavailableError, OverloadError}
        assert "status 503" in str(errors[0])
        assert world.fetches <= 3
        assert await world.who(sub="newer")
        world.status, world.keys = 200, [published("second")]
        assert await world.people.authenticate(unknown)

    play(scene)


def test_the_doctor_names_what_is_wrong_with_the_provider(play):
    async def scene(world):
        for document, cause in (
            ({"issuer": "https://other.example"}, 'calls itself "https://other.example"'),
            ({"jwks_uri": "ftp://127.0.0.1/keys"}, "not an https address"),
            ({"jwks_uri": f"{world.issuer}/other"}, "no list of keys"),
            ({"padding": "x" * 2**20}, "larger than 1 MiB"),
        ):
            world.document = document
            (check,) = await world.people.check()
            assert (check.verdict, cause in check.message) == (VERDICT_FAULT, True), check.message
        world.document = {}
        world.configure()
        assert [check.verdict for check in await world.people.check()] == [VERDICT_OK, VERDICT_WARNING]

    play(scene)


def test_a_providers_own_authority_is_trusted_only_if_named_and_no_key_beside_it_is_passed_on(play, tmp_path):
    make_set(tmp_path, [])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "public.crt", tmp_path / "public.key")
    both = (tmp_path / "ca.key").read_text() + (tmp_path / "ca.crt").read_text()
    (tmp_path / "both.pem").write_text(both, "utf-8-sig", newline="\r\n")

    async def untrusted(world):
        with pytest.raises(UnavailableError, match=r"oidc\.ca"):
            await world.who()

    async def trusted(world):
        assert await world.who()
        assert world.people.provider.authorities == (tmp_path / "ca.crt").read_text()

    play(untrusted, tls=tls)
    play(trusted, tls=tls, ca=tmp_path / "both.pem")


def test_a_submit_without_sign_in_does_not_import_its_libraries():
    code = "import sys, berth_submit.main; print(sorted({'jwt', 'aiohttp'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("oidc: {issuer: 'http://id.example.org', clientId: berth}", "oidc.issuer: .* http is for loopback only"),
        ("oidc: {issuer: 'https://a.example/.well-known/openid-configuration', clientId: b}", "of a document"),
        ("oidc: {issuer: 'https://a.example', clientID: b}", 'did you mean "clientId"'),
        ("teams: {vision: {groups: [cv]}}", "add oidc"),
        ("oidc: {issuer: 'https://a.example', clientId: b, ca: absent.pem}", "oidc.ca: cannot read"),
        ("oidc: {issuer: 'https://a.example', clientId: b, ca: berth.yaml}", "no readable certificate"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, text, problem):
    (tmp_path / "berth.yaml").write_text(text)
    with pytest.raises(InputError, match=problem):
        provider.Provider(load_config(tmp_path / "berth.yaml").oidc)
