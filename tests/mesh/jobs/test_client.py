"""The Python clients, against one mesh that runs real processes."""

import asyncio
import dataclasses
import inspect
import json
from datetime import timedelta

import pytest

import berth
from berth import AsyncClient, Client, EndReason, JobSpec, JobState, Manifest, WaitReason
from tests.support.jobs import pod, shell, too_large, until_exists
from tests.support.mesh import wait_until


@pytest.fixture
def client(mesh):
    return mesh.client()


def output(chunks):
    return b"".join(chunk.data for chunk in chunks)


def test_a_job_from_submit_to_result(client, tmp_path):
    spec = shell("echo $WORD > out; cat out", name="greet", env={"WORD": "hi"}, working_dir=tmp_path, priority=0)
    spec = dataclasses.replace(spec, requests={"cpu": 0.1, "memory": "1Mi"}, labels={"a": "b"})

    job = client.wait(client.submit(spec), timeout=60)

    assert (job.name, job.state, job.exit_code, job.cluster) == ("greet", JobState.SUCCEEDED, 0, "local")
    assert (job.priority, job.requests, job.labels) == (0, {"cpu": 100, "memory": 2**20}, {"a": "b"})
    (run,) = job.runs
    assert run.end_reason is EndReason.COMPLETED
    assert job.submit_time <= run.end_time
    assert output(client.logs(job.id)) == (tmp_path / "out").read_bytes() == b"hi\n"


def test_numbers_and_paths_in_a_job_become_text(client, tmp_path):
    spec = JobSpec(["sh", "-c", 'echo "$0 $1 $LR"', 0.1, tmp_path], name=7, env={"LR": 1e-4}, labels={"seed": 3})
    job = client.wait(int(client.submit(spec)), timeout=60)
    assert (job.name, job.labels) == ("7", {"seed": "3"})
    assert output(client.logs(int(job.id))) == f"0.1 {tmp_path} 0.0001\n".encode()


def test_jobs_are_found_by_name_and_time_and_from_the_newest(mesh, client):
    a, b, c, other = (client.submit(too_large(name=name)) for name in ("find-a", "find-b", "find-c", "unfound"))
    moment = client.get(b).submit_time

    async def ids_in_async(**search):
        async with AsyncClient(state_dir=mesh.state_dir) as async_client:
            return [job.id async for job in async_client.list(**search)]

    for search, expected in [
        ({"name": "find-?"}, [a, b, c]),
        ({"name": "find-*", "newest_first": True}, [c, b, a]),
        ({"name": "find-*", "last": 2}, [b, c]),
        ({"last": 2, "newest_first": True}, [other, c]),
        ({"ids": [b, a, c], "last": 1}, [c]),
        ({"since": moment}, [b, c, other]),
        ({"name": "find-*", "since": timedelta(days=1), "until": moment}, [a]),
    ]:
        assert [job.id for job in client.list(**search)] == asyncio.run(ids_in_async(**search)) == expected
    options = "--name", "find-*", "--since", "30d", "--until", moment.date() + timedelta(1), "--last", 2
    assert [job["id"] for job in mesh.json("list", *options, "--newest-first")] == [c, b]
    with pytest.raises(TypeError, match="unknown filter 'name'"):
        client.cancel_matching(name="find-a", states=["queued"])


def test_both_clients_take_a_number_as_an_id(mesh, client):
    text = client.submit(too_large())
    number = int(text)
    assert client.get(number).id == next(client.list(ids=[number])).id == next(client.watch(ids=number)).job_id == text
    assert client.explain(number).state is JobState.QUEUED
    assert client.cancel(number) == (text,)
    assert client.retry(number) == 1

    async def the_same():
        async with AsyncClient(mesh.address, token=mesh.token) as other:
            assert (await other.get(number)).id == text
            assert (await other.explain(number)).state is JobState.QUEUED
            assert await other.cancel([number]) == (text,)
            assert (await other.wait(number, timeout=60)).state is JobState.CANCELLED
            assert [chunk async for chunk in other.logs(number)] == []
            with pytest.raises(berth.NotFoundError, match="987"):
                await other.get_plan(987)

    asyncio.run(the_same())


def test_a_request_id_returns_the_same_jobs_and_refuses_others(client):
    first = client.submit_many([too_large(), too_large()])
    assert client.submit_many([too_large(), too_large()], request_id=first.request_id) == first
    assert client.submit_many([too_large(), too_large()]).ids != first.ids
    with pytest.raises(berth.InvalidRequestError):
        client.submit(too_large(), request_id=first.request_id)


def test_files_and_manifests_go_in_one_request(client, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(pod("a")))
    ids = client.submit_files(tmp_path / "a.json", Manifest(json.dumps(pod("b")))).ids
    assert [job.name for job in client.wait_many(reversed(ids), timeout=60)] == ["b", "a"]


def test_the_servers_warnings_are_not_lost(client):
    with pytest.warns(UserWarning, match="400m"):
        client.submit(JobSpec(["true"], requests={"memory": "400m"}))


def test_more_jobs_than_a_page_or_a_filter_holds(client):
    ids = [job for _ in range(2) for job in client.submit_many([too_large(labels={"many": "yes"})] * 5_100).ids]
    assert [job.id for job in client.list(label_selector="many")] == ids
    assert list(client.cancel(ids)) == ids
    ended = []
    assert len(client.wait_many(ids, on_end=lambda *end: ended.append(end))) == len(ids)
    assert ended == [(job, JobState.CANCELLED) for job in ids]


def test_an_empty_list_selects_nothing(client):
    job = client.submit(too_large())
    assert client.cancel([]) == client.wait_many([]) == ()
    assert [*client.list(ids=[])] == [*client.list(states=[])] == []
    assert client.get(job).state is JobState.QUEUED


def test_wait_times_out_and_leaves_the_job(client):
    job = client.submit(too_large())
    with pytest.raises(TimeoutError, match=f"job {job} has not ended"):
        client.wait(job, timeout=0.1)
    assert client.explain(job).reason is WaitReason.NO_ROOM
    assert client.cancel(job, reason="enough") == (job,)
    assert client.get(job).cancellation.reason == "enough"


def test_errors_carry_the_servers_reason(client):
    with pytest.raises(berth.NotFoundError) as caught:
        client.wait("999999")
    assert caught.value.reason == "NO_SUCH_JOB"


def test_the_environment_names_a_mesh(mesh, monkeypatch):
    monkeypatch.setenv("BERTH_ADDRESS", mesh.address)
    monkeypatch.setenv("BERTH_TOKEN", mesh.token)
    with Client() as client:
        assert client.clusters()[0].ready
    with Client(token="wrong") as client, pytest.raises(berth.BerthError, match=r"token|credential"):
        client.clusters()


def test_a_folders_token_goes_only_to_its_own_address(mesh, monkeypatch):
    monkeypatch.setenv("BERTH_STATE_DIR", str(mesh.state_dir))
    with Client(mesh.address) as client:
        assert client.clusters()
    sampler = json.loads((mesh.state_dir / "mesh.yaml").read_text())["services"]["sampler"]
    with Client(sampler) as client, pytest.raises(berth.BerthError, match="set BERTH_TOKEN"):
        client.clusters()


def test_watch_resumes_across_a_restart_of_submit(mesh, client):
    events = client.watch(label_selector="watched")
    first = client.submit(too_large(labels={"watched": "yes"}))
    seen = next(events)

    mesh.kill("submit")
    second = client.submit(too_large(labels={"watched": "yes"}))
    client.cancel(first)

    expected = [(second, "queued"), (first, "cancelled")]
    assert (seen.job_id, seen.state) == (first, "queued")
    for stream in (events, client.watch(label_selector="watched", cursor=seen.cursor)):
        assert [(event.job_id, event.state) for event in (next(stream), next(stream))] == expected


@pytest.mark.parametrize("service", ["submit", "agent-local"])
def test_logs_resume_with_no_gap_and_no_repeat(mesh, client, tmp_path, service):
    job = client.submit(shell(f"echo before; {until_exists(tmp_path / 'go')}; echo after"))
    chunks = client.logs(job, follow=True)
    first = next(chunks)

    mesh.kill(service)
    (tmp_path / "go").touch()

    assert (first.data, output(chunks)) == (b"before\n", b"after\n")
    assert output(client.logs(job, cursor=first.cursor)) == b"after\n"


def test_the_async_client_has_the_same_methods():
    def methods(kind):
        return {name: inspect.signature(method).parameters for name, method in vars(kind).items() if name[0] != "_"}

    assert methods(AsyncClient) == methods(Client)


def test_the_async_client_across_a_restart_of_submit(mesh, tmp_path):
    async def scenario():
        async with AsyncClient(state_dir=mesh.state_dir) as client:
            events = await client.watch(states=["succeeded"], label_selector="async")
            job = await client.submit(shell(f"echo a; {until_exists(tmp_path / 'go')}; echo b", labels={"async": "1"}))
            chunks = client.logs(job, follow=True)
            assert (await anext(chunks)).data == b"a\n"
            waiting = asyncio.create_task(client.wait(job))
            with pytest.raises(berth.WaitTimeoutError):
                await client.wait(job, timeout=0.1)

            await asyncio.to_thread(mesh.kill, "submit")
            (tmp_path / "go").touch()

            assert output([chunk async for chunk in chunks]) == b"b\n"
            assert (await waiting).state is JobState.SUCCEEDED
            assert (await anext(events)).job_id == job
            assert [each async for each in client.list(label_selector="async")] == [await client.get(job)]

    asyncio.run(scenario())


def test_the_async_clients_other_calls(mesh, client):
    wait_until(lambda: client.clusters()[0].ready)

    async def scenario():
        async with AsyncClient(state_dir=mesh.state_dir) as client:
            (job,) = (await client.submit_files(Manifest(json.dumps(pod("big", cpu="9999"))))).ids
            assert (await client.explain(job)).reason is WaitReason.NO_ROOM
            assert await client.cancel([job]) == (job,)
            assert (await client.clusters())[0].name == (await client.nodes()).nodes[0].cluster == "local"
            with pytest.raises(berth.NotFoundError) as caught:
                await client.get("999999")
            assert caught.value.reason == "NO_SUCH_JOB"

    asyncio.run(scenario())
