"""People and their teams on a running mesh, with a real OIDC provider."""

import base64
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest

from berth import AccessDeniedError, GroupSpec, JobSpec
from berth_api.v1.sign_in_pb2 import GetSignInRequest, WhoAmIRequest
from berth_api.v1.sign_in_pb2_grpc import SignInServiceStub
from berth_api.v1.submit_pb2 import WatchJobsRequest
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from berth_api.v1.token_pb2 import ListTokensRequest, RevokeTokenRequest
from tests.support.mesh import Mesh, wait_until
from tests.support.oidc_provider import CLIENT, OTHER_CLIENT, OidcProvider
from tests.support.users import bearer, channel_to, client_with, make_token, token_call
from tests.support.visitor import Visitor

GROUPS = {"ada": ["asr", "cv"], "bo": ["cv"], "cy": ["asr"], "root": ["ops"], "temp": ["interns"]}
SCOPES = "email groups offline_access"
TEAMS = {"vision": {"groups": ["cv"]}, "speech": {"groups": ["asr"]}}


@pytest.fixture(scope="module")
def provider():
    with OidcProvider(groups=GROUPS) as provider:
        yield provider


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory, provider):
    oidc = {"issuer": provider.issuer, "clientId": CLIENT, "scopes": SCOPES, "publicClientSecret": "open"}
    config = {"oidc": oidc, "teams": TEAMS, "administrators": {"groups": ["ops"]}, "limits": {"streamsPerUser": 1}}
    provider.set(down=True)  # Which must not keep the mesh from starting.
    with Mesh(tmp_path_factory.mktemp("mesh"), config, console=True) as mesh:
        provider.set(down=False)
        yield mesh


@pytest.fixture
def channel(mesh):
    with channel_to(mesh.address) as channel:
        yield channel


def who(channel, token, *metadata):
    return SignInServiceStub(channel).WhoAmI(WhoAmIRequest(), metadata=[*bearer(token), *metadata], timeout=60)


def refusal(channel, token, *metadata):
    try:
        who(channel, token, *metadata)
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"
    return ""


def test_anyone_is_told_where_to_sign_in_and_each_token_whose_it_is(mesh, channel, provider):
    told = SignInServiceStub(channel).GetSignIn(GetSignInRequest(), timeout=60)
    assert (told.issuer, told.client_id, told.scopes) == (provider.issuer, CLIENT, ["openid", *SCOPES.split()])
    assert told.client_secret == "open"
    token = provider.sign_in("ada")["id_token"]
    ada = who(channel, token)
    assert (ada.user, ada.person, ada.admin, ada.teams) == ("vision", "ada@example.org", False, ["vision", "speech"])
    assert ada.expire_time.seconds > time.time()
    assert who(channel, token, ("berth-team", "speech")).user == "speech"
    assert "not in the team" in refusal(channel, token, ("berth-team", "other"))
    robot = who(channel, make_token(mesh, "robot", "ci", lifetime_seconds=600))
    assert (robot.user, robot.person, robot.token, robot.HasField("expire_time")) == ("robot", "", "ci", True)
    assert who(channel, mesh.token).admin
    assert "publishes 1 signing key" in mesh.cli("doctor", check=False).stdout
    assert token not in mesh.log("submit")


def test_a_token_with_200_groups_is_taken_every_time(channel, provider):
    token = provider.signed("ada", groups=["cv", *(str(uuid.uuid4()) for _ in range(200))], padding="x" * 3000)
    assert {who(channel, token).user for _ in range(20)} == {"vision"}


def test_a_token_that_has_expired_is_for_another_issuer_or_audience_or_is_unsigned_is_refused(channel, provider):
    _, claims, _ = provider.sign_in("bo")["id_token"].split(".")
    unsigned = base64.urlsafe_b64encode(b'{"alg":"none"}').rstrip(b"=").decode()
    for token, cause in (
        (f"{unsigned}.{claims}.", "it is unsigned"),
        (provider.sign_in("bo", OTHER_CLIENT)["id_token"], "its audience is"),
        (provider.signed("bo", iss=f"{provider.issuer}/other"), "its issuer is"),
    ):
        assert refusal(channel, token).startswith(f"UNAUTHENTICATED: the ID token was refused: {cause}")
    provider.set(token_seconds=1)
    brief = provider.sign_in("bo")["id_token"]
    provider.set(token_seconds=3600)
    wait_until(lambda: "it expired" in refusal(channel, brief), interval=0.2)
    assert "PERMISSION_DENIED: eve@example.org is in no team" in refusal(channel, provider.sign_in("eve")["id_token"])


def test_sign_in_works_after_the_keys_rotate_and_the_old_key_no_longer_does(channel, provider):
    old = provider.sign_in("bo")["id_token"]
    assert who(channel, old).user == "vision"
    provider.rotate_keys()
    assert who(channel, provider.sign_in("bo")["id_token"]).user == "vision"
    assert "its signature" in refusal(channel, old)


@pytest.mark.parametrize("gang", [False, True])
def test_a_team_owns_its_jobs_and_each_records_who_did_what(mesh, provider, gang):
    with (
        client_with(mesh, provider.signed("ada")) as ada,
        client_with(mesh, provider.signed("bo")) as bo,
        client_with(mesh, provider.signed("cy")) as cy,
        client_with(mesh, provider.signed("root"), as_user="vision") as root,
    ):
        group = ada.submit(JobSpec(["true"], node_selector="no=node", group=GroupSpec(2, gang=gang)))
        member = next(bo.list(group=group)).id
        with pytest.raises(AccessDeniedError):
            cy.cancel(group)
        bo.hold(group)
        bo.cancel(group)
        root.retry(group)
        for job in map(ada.get, (group, member)):
            assert (job.user, job.submitted_by, job.retried_by) == ("vision", "ada@example.org", "root@example.org")
            assert (job.cancellation.user, job.cancellation.person) == ("vision", "bo@example.org")
            assert "example.org" not in repr(cy.get(job.id))
        assert ada.get(group).changes[0].person == "bo@example.org"
        assert "example.org" not in repr(cy.explain(member))
        if gang:
            job_id = root.submit(JobSpec(["true"], node_selector="no=node"))
            assert mesh.json("get", job_id)["submitted_by"] == "root@example.org"
            story = " ".join(mesh.cli("get", job_id).stdout.split())
            assert "Submitted by: root@example.org Submitted with: a sign-in, acting for vision" in story


def test_a_teams_token_is_the_same_user_and_its_members_see_but_cannot_revoke_it(mesh, provider):
    with client_with(mesh, make_token(mesh, "vision", "ci")) as ci, client_with(mesh, provider.signed("bo")) as bo:
        job = bo.get(ci.submit(JobSpec(["true"], node_selector="no=node")))
        assert (job.redacted, job.submitted_with, job.submitted_by) == (False, "ci", None)
        assert [token.name for token in token_call(bo, ListTokensRequest()).tokens] == ["ci"]
        with pytest.raises(AccessDeniedError):
            token_call(bo, RevokeTokenRequest(name="ci"))


def watch(channel, token):
    stream = SubmitServiceStub(channel).WatchJobs(WatchJobsRequest(), metadata=bearer(token), timeout=90)
    next(stream)
    return stream


def test_a_member_at_a_limit_does_not_hold_up_the_rest_of_the_team(channel, provider):
    streams = [watch(channel, provider.signed("ada"))]
    with pytest.raises(grpc.RpcError, match=r"ada@example\.org.* has 1 watches"):
        watch(channel, provider.signed("ada"))
    streams.append(watch(channel, provider.signed("bo")))
    assert all(stream.is_active() for stream in streams)


def test_teams_change_with_no_restart_and_a_stream_ends_with_its_team_but_not_with_its_token(mesh, channel, provider):
    def reload(teams):
        mesh.config["teams"] = teams
        mesh.write_config()
        assert mesh.cli("reload").stdout == "changed teams\n"

    reload(TEAMS | {"guests": {"groups": ["interns"]}})
    wait_until(lambda: not refusal(channel, provider.signed("temp")), interval=0.2)

    def open_briefly():
        token = provider.signed("temp", exp=time.time() + 1)
        try:
            return token, watch(channel, token)
        except grpc.RpcError as error:
            if "it expired" not in error.details():
                raise

    token, stream = wait_until(open_briefly)
    wait_until(lambda: re.search(r"expired (?![01] )", refusal(channel, token)), interval=0.2)  # Past a recheck.
    reload(TEAMS)
    with pytest.raises(grpc.RpcError, match="lost the rights"):
        list(stream)


def test_the_audit_trail_has_each_sign_in_once_and_names_the_person(mesh, channel, provider):
    def sign_ins():
        return [
            each.after for each in mesh.client().audit(timedelta(hours=1), user="root@example.org", action="sign-in")
        ]

    who(channel, provider.sign_in("root")["id_token"])
    earlier = sign_ins()
    token = provider.sign_in("root")["id_token"]
    for _ in range(2):
        SignInServiceStub(channel).WhoAmI(WhoAmIRequest(signing_in=True), metadata=bearer(token), timeout=60)
        list(client_with(mesh, token, as_user="vision").list())
    assert earlier
    assert sign_ins() == [*earlier, {"role": "admin", "teams": ""}]
    *_, last = mesh.client().audit(timedelta(hours=1), action="job.list")
    assert (last.person, last.token, last.acting_for) == ("root@example.org", "sign-in", "vision")


def sign_in_to_console(visitor, provider, name, **options):
    page = visitor.open("/sign-in/provider?next=/fleet").location
    return provider.browse(page, name, come_back=False, **options)


@pytest.fixture
def visitor(mesh, channel, provider):
    url = SignInServiceStub(channel).GetSignIn(GetSignInRequest(), timeout=60).console_url
    wait_until(lambda: (mesh.state_dir / "logs/console.log").exists() and "serves the console" in mesh.log("console"))
    provider.set(secret="open")
    yield Visitor(url)
    provider.set(secret="")


def test_a_person_signs_in_to_the_console_and_chooses_a_team(visitor, provider):
    assert "/sign-in/provider" in visitor.open("/sign-in").text
    back = sign_in_to_console(visitor, provider, "ada")
    assert "another tab or browser" in Visitor(visitor.origin).open(back).text
    assert 'aria-current="true">vision' in visitor.open(visitor.open(back).location).text
    assert visitor.open("/sign-in/team", {"team": "other"}).status == 403
    assert visitor.open("/sign-in/team", {"team": "speech", "next": "/fleet"}).location == "/fleet"
    assert 'aria-current="true">speech' in visitor.open("/sign-in/team").text


def test_the_console_says_why_a_person_is_not_let_in(visitor, provider):
    assert "access_denied" in visitor.open(sign_in_to_console(visitor, provider, "bo", agree=False)).text
    refused = visitor.open(sign_in_to_console(visitor, provider, "nobody"))
    assert (refused.status, "team" in refused.text) == (403, True)


def test_the_console_refreshes_a_sign_in_waits_for_its_provider_and_revokes_it(visitor, provider):
    provider.set(token_seconds=3)
    try:
        assert visitor.open(sign_in_to_console(visitor, provider, "bo")).location == "/fleet"
        provider.set(down=True, token_seconds=3600)
        wait_until(lambda: visitor.open("/sign-in/team").status == 503, interval=0.25)
    finally:
        provider.set(down=False, token_seconds=3600)
    with ThreadPoolExecutor(4) as tabs:  # A refresh token that was used twice would end the sign-in.
        wait_until(lambda: {each.status for each in tabs.map(visitor.open, ["/sign-in/team"] * 4)} == {200}, 60, 0.25)
    before = provider.requests()["/token/revocation"]
    assert visitor.open("/sign-out", {}).location == "/sign-in"
    assert provider.requests()["/token/revocation"] == before + 1
