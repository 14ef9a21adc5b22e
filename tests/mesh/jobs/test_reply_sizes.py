"""Every reply reaches a client that has gRPC's default limit of 4 MiB, and nothing is lost between replies."""

import asyncio
import json

import pytest

import berth
from berth_api.v1 import moves_pb2, sharing_pb2, submit_pb2
from berth_api.v1.moves_pb2_grpc import MovesServiceStub
from berth_api.v1.sharing_pb2_grpc import SharingServiceStub
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.db.sqlite import SqliteLedger
from berth_ledger.moves import plans
from tests.support.mesh import Mesh
from tests.support.simulated import simulated
from tests.support.users import bearer, channel_to

HEAVY = {f"{'p' * 60}.{'q' * 60}.example.org/label-{number}": "v" * 63 for number in range(250)}  # 52 kB.
NODES = [f"node-{number:02}" for number in range(45)]


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    clusters = [simulated(folder, name, [(node, {"cpu": 1}, HEAVY) for node in NODES]) for name in ("east", "west")]
    with Mesh(folder, {"clusters": clusters}, ledger="sqlite") as mesh:
        yield mesh


@pytest.fixture
def ask(module_mesh):
    """Make a call as a client in another language would."""
    with channel_to(module_mesh.address) as channel:

        def call(stub, request):
            method = getattr(stub(channel), type(request).__name__.removesuffix("Request"))
            return method(request, metadata=bearer(module_mesh.token))

        yield call


def all_pages(ask, stub, request, field):
    pages = [ask(stub, request)]
    while pages[-1].next_page_token:
        request.page_token = pages[-1].next_page_token
        pages.append(ask(stub, request))
    assert sum(page.ByteSize() for page in pages) > 4 * 2**20
    return [item for page in pages for item in getattr(page, field)]


def store(mesh, change, *arguments):
    """Write to the ledger what would take hours to come about."""

    async def write():
        ledger = SqliteLedger(mesh.state_dir / "ledger.db")
        try:
            return await ledger.write(change, *arguments)
        finally:
            await ledger.close()

    return asyncio.run(write())


def with_both_clients(mesh, method, *arguments):
    async def call():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as client:
            return await getattr(client, method)(*arguments)

    result = getattr(mesh.client(), method)(*arguments)
    assert asyncio.run(call()) == result
    return result


def test_a_page_of_5000_jobs_with_14_labels_each_is_cut_short(module_mesh, ask):
    labels = {f"example.org/label-number-{number}": "v" * 40 for number in range(14)}
    job = berth.JobSpec(["work"], labels=labels, node_selector="no=node", group=berth.GroupSpec(5000, parallelism=1))
    group = module_mesh.client().submit(job)
    request = submit_pb2.ListJobsRequest(page_size=5000, filter={"group_id": group})
    assert [each.index for each in all_pages(ask, SubmitServiceStub, request, "jobs")] == list(range(5000))


def test_a_page_of_nodes_is_cut_short(ask):
    nodes = all_pages(ask, SubmitServiceStub, submit_pb2.ListNodesRequest(), "nodes")
    assert [(each.cluster, each.name) for each in nodes] == [(name, n) for name in ("east", "west") for n in NODES]


def test_a_job_with_very_many_runs_gives_its_latest_and_the_clients_fetch_the_rest(module_mesh, ask):
    client = module_mesh.client()
    job_id = client.submit(berth.JobSpec(["work"], node_selector="no=node"))
    client.cancel(job_id)

    def add_runs(transaction):
        rows = [(int(job_id) * RUNS_PER_JOB + n, "east", "a", str(n), 1.0, 2.0, "m" * 2000) for n in range(1, 2501)]
        transaction.insert("runs", ("id", "cluster", "node", "uid", "recorded_at", "ended_at", "message"), rows)
        transaction.execute("UPDATE jobs SET runs = 2500 WHERE id = ?", int(job_id))

    store(module_mesh, add_runs)
    (listed,) = ask(SubmitServiceStub, submit_pb2.ListJobsRequest(filter={"ids": [job_id]})).jobs
    for job in (listed, ask(SubmitServiceStub, submit_pb2.GetJobRequest(id=job_id)).job):
        assert 1 < job.runs[0].number < job.runs[-1].number == 2500
    assert [run.number for run in with_both_clients(module_mesh, "get", job_id).runs] == list(range(1, 2501))


def test_a_long_plan_gives_its_first_moves_and_the_clients_fetch_the_rest(module_mesh, ask):
    moves = [plans.PlannedMove(f"ns/{n}", "w" * 500, "s" * 253, "t" * 253, str(n), batch=n) for n in range(5000)]
    plan_id = str(store(module_mesh, plans.store, plans.Draft("east", "consolidate", "ops"), moves))
    first = ask(MovesServiceStub, moves_pb2.GetPlanRequest(id=plan_id)).plan
    assert 0 < len(first.moves) < first.move_count
    whole = with_both_clients(module_mesh, "get_plan", plan_id)
    assert [move.subject for move in whole.moves] == [move.pod for move in moves]


def test_the_usage_of_very_many_users_comes_in_pages(module_mesh, ask):
    users = [f"user-{number:04}" for number in range(500)]
    amounts = json.dumps(dict.fromkeys(list(HEAVY)[:30], 1))
    columns = ("kind", "pool", "owner", "amounts", "reason", "changed_by", "changed_at")
    rows = [(1, "default", user, amounts, "", "ops", 1.0) for user in users]
    store(module_mesh, lambda transaction: transaction.insert("limits", columns, rows))
    reports = all_pages(ask, SharingServiceStub, sharing_pb2.GetUsageRequest(all_users=True), "reports")
    assert [each.user for each in reports if each.user.startswith("user-")] == users
    assert [each.user for each in with_both_clients(module_mesh, "usage_by_user")] == [each.user for each in reports]


def test_only_the_first_warnings_of_a_submission_are_sent(ask):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}}
    pod["spec"] = {"nodeSelector": {"no": "node"}, "containers": [{"name": "c", "command": ["work"]}]}
    files = [{"filename": f"{number:04096}", "content": json.dumps(pod).encode()} for number in range(1100)]
    warnings = ask(SubmitServiceStub, submit_pb2.SubmitJobsRequest(manifests=files)).warnings
    assert [each.partition(":")[0] for each in warnings] == [file["filename"] for file in files[:20]]
