"""Tokens, what a user may do with another's jobs, and where secrets must not turn up."""

import getpass
import json

import pytest

from berth import AccessDeniedError, BerthError, GroupSpec, InvalidRequestError, JobSpec, Manifest
from berth_api.v1.token_pb2 import CreateTokenRequest, ListTokensRequest, RevokeTokenRequest
from tests.support.mesh import Mesh, wait_until
from tests.support.users import client_with, make_token, revoke_token, token_call


def waiting_job(**fields):
    return JobSpec(["true"], node_selector="private=selector", **fields)


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    with Mesh(
        tmp_path_factory.mktemp("mesh"), env={"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    ) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def owner(module_mesh):
    with client_with(module_mesh, make_token(module_mesh, "owner", "laptop")) as client:
        yield client


@pytest.fixture(scope="module")
def other(module_mesh):
    with client_with(module_mesh, make_token(module_mesh, "other")) as client:
        yield client


def test_a_token_is_made_used_listed_and_revoked_on_the_command_line(mesh):
    token = mesh.cli("token", "create", "builder", "--name", "ci", "--expires", "1d").stdout.strip()
    env = {"BERTH_ADDRESS": mesh.address, "BERTH_TOKEN": token}
    (listed,) = json.loads(mesh.cli("token", "list", "-o", "json", env=env).stdout)
    assert (listed["user"], listed["name"], listed["admin"], listed["state"]) == ("builder", "ci", False, "valid")
    assert listed["expire_time"] > listed["create_time"]
    mesh.cli("token", "revoke", "ci", env=env)
    assert "revoked or expired" in mesh.cli("list", env=env, check=False).stderr


def test_tokens_are_their_users_own_and_their_names_are_not_reused(mesh, owner, other):
    for request in (ListTokensRequest(user="owner"), RevokeTokenRequest(user="owner", name="laptop")):
        with pytest.raises(AccessDeniedError):
            token_call(other, request)
    admin = mesh.client()
    for fields in ({"name": "laptop"}, {"name": "state-folder"}, {"name": "a/b"}, {"name": "x", "lifetime_seconds": 0}):
        with pytest.raises(InvalidRequestError):
            token_call(admin, CreateTokenRequest(user="owner", **fields))
    pages = admin._transport.pages("ListTokens", ListTokensRequest(page_size=1))
    users = [token.user for page in pages for token in page.tokens]
    assert users.count("owner") == users.count("other") == 1


@pytest.mark.parametrize("end", ["revoked", "expired"])
def test_an_open_stream_ends_with_its_token(mesh, end):
    token = make_token(mesh, "watcher", end, lifetime_seconds=2 if end == "expired" else None)
    with client_with(mesh, token) as client:
        events = client.watch(user="watcher")
        if end == "revoked":
            revoke_token(mesh, "watcher", end)
        with pytest.raises(AccessDeniedError):
            next(events)


def test_another_user_sees_where_a_job_is_but_not_what_it_is(mesh, owner, other):
    job_id = owner.submit(waiting_job(name="private-name", labels={"private": "label"}, requests={"cpu": 1}))
    explanation = other.explain(job_id)
    assert explanation.state == "queued"
    assert "private" not in repr(explanation)
    assert not list(other.list(label_selector="private=label"))
    assert [job.id for job in owner.list(label_selector="private=label")] == [job_id]
    with pytest.raises(AccessDeniedError):
        other.watch(user="owner", label_selector="private=label")
    assert not list(other.list(name="private-*"))
    assert [job.id for job in owner.list(name="private-*")] == [job_id]
    with pytest.raises(AccessDeniedError):
        list(other.list(user="owner", name="p*"))
    owner.cancel(job_id, reason="private reason")
    for seen in (other.get(job_id), *other.list(ids=[job_id])):
        assert (seen.user, seen.state, seen.requests, seen.redacted) == ("owner", "cancelled", {"cpu": 1000}, True)
        assert "private" not in repr(seen)
        assert "laptop" not in repr(seen)
        assert seen.trace_id is None
    assert mesh.client().get(job_id) == owner.get(job_id)
    assert owner.get(job_id).name == "private-name"


def test_another_users_gang_is_shown_as_a_gang(owner, other):
    gang = owner.submit(waiting_job(group=GroupSpec(2, gang=True)))
    seen = other.get(gang)
    assert (seen.redacted, seen.group.gang, seen.group) == (True, True, owner.get(gang).group)


def test_a_user_cancels_retries_and_reads_only_their_own(mesh, owner, other):
    theirs = owner.submit(waiting_job(group=GroupSpec(2)))
    member = next(owner.list(group=theirs)).id
    own = other.submit(waiting_job())
    for attempt in (
        lambda: other.cancel([own, member]),
        lambda: other.cancel_matching(group=theirs),
        lambda: other.cancel_matching(user="owner", dry_run=True),
        lambda: other.retry(theirs),
        lambda: list(other.logs(theirs)),
        lambda: list(other.logs(member)),
    ):
        with pytest.raises(AccessDeniedError):
            attempt()
    assert other.cancel_matching(states=["queued"]).ids == (own,)
    assert mesh.client().cancel(theirs) == (theirs,)
    job = owner.get(member)
    assert (job.submitted_with, job.cancellation.cancelled_with) == ("laptop", "state-folder")
    assert owner.retry(theirs) == 2


def test_an_administrator_acts_for_a_user_with_that_users_rights(mesh, owner):
    job_id = mesh.cli("run", "--as", "other", "--detach", "--", "true").stdout.strip()
    assert f"token state-folder of {getpass.getuser()}, acting for other" in mesh.cli("get", job_id).stdout
    assert owner.get(job_id).user == "other"
    assert "only an administrator" in mesh.cli("--as", "other", "token", "create", "x", check=False).stderr
    with pytest.raises(AccessDeniedError):
        mesh.client(as_user="owner").cancel(job_id)
    with client_with(mesh, make_token(mesh, "plain"), as_user="other") as plain, pytest.raises(AccessDeniedError):
        plain.get(job_id)


def test_no_secret_reaches_a_log_a_trace_or_an_error(mesh):
    token, value, wrong = make_token(mesh, "careful"), "8675309421337", "berth_" + "w" * 43
    pod = "{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {containers: [{name: c, command: [x], env: [%s]}]}}"
    said = []
    with client_with(mesh, token) as client, client_with(mesh, wrong) as stranger:
        jobs = [JobSpec([program], env={"KEY": value}) for program in ("true", "no-such-program")]
        ended = client.wait_many(client.submit_many(jobs).ids, timeout=60)
        said += [repr(ended), *(repr(client.explain(job.id)) for job in ended)]
        entries = (
            f"{{name: K, value: {value}}}",
            f"{{name: K, value: '{value}}}",
            f"{{name: K={value}}}",
            f"K={value}",
        )
        for attempt in (
            *(lambda entry=entry: client.submit_files(Manifest(pod % entry)) for entry in entries),
            lambda: client.submit(JobSpec(["true"], env={"KEY": value + "\0"})),
            lambda: token_call(client, RevokeTokenRequest(name=token)),
            lambda: stranger.get("1"),
        ):
            with pytest.raises(BerthError) as refusal:
                attempt()
            said.append(str(refusal.value))
    wait_until(lambda: ended[0].trace_id in mesh.log("submit"))
    said += [file.read_text() for file in (mesh.state_dir / "logs").iterdir()]
    for secret in (token, wrong, value, mesh.token, (mesh.state_dir / "service-token").read_text().strip()):
        assert not [text[:300] for text in said if secret in text]
    assert not any(token.encode() in file.read_bytes() for file in mesh.state_dir.glob("ledger.db*") if file.is_file())
