"""What an operator does to a fleet through the public API: cordons and give-ups."""

import asyncio
import secrets
import signal
import time
from contextlib import ExitStack, contextmanager

import grpc

from berth_api.v1 import admin_pb2
from berth_api.v1.admin_pb2_grpc import AdminServiceStub
from tests.faults import books
from tests.faults.load import host_work, workload
from tests.faults.rig.nemesis.turn import Kind

USER = "operator"
_PATIENCE_SECONDS = 90
_FORCE_AFTER_SECONDS = 2
_JOB_SECONDS = 3
_REFUSALS = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION)


async def _call(turn, method, request):
    """Return the reply, or None if it is refused.

    The call passes no relay and is never abandoned, or it could take effect after the call that undoes it.
    """
    fleet, deadline = turn.fleet, time.monotonic() + _PATIENCE_SECONDS
    metadata = (("authorization", f"Bearer {fleet.token}"),)
    while time.monotonic() < deadline:
        submit = turn.dice.choice(fleet.copies_of("submit"))
        async with fleet.channel(f"127.0.0.1:{submit.port}", [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                call = getattr(AdminServiceStub(channel), method)
                return await call(request, metadata=metadata, timeout=_PATIENCE_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() in _REFUSALS:
                    return None
        await asyncio.sleep(0.2)
    fleet.troubles.append(f"{method} kept failing for {request.cluster}")
    return None


async def _cordon(turn):
    fleet, dice = turn.fleet, turn.dice
    cluster = dice.choice([*fleet.clusters, *[host_work.CLUSTER] * fleet.whole])
    if not turn.is_free(("operator", cluster)):
        return None
    nodes = host_work.WORKERS if cluster == host_work.CLUSTER else [f"node-{n}" for n in range(fleet.nodes_per_cluster)]
    place = {"cluster": cluster, "node": dice.choice(nodes) if dice.random() < 0.7 else ""}
    with turn.using(("operator", cluster)):
        answer = await _call(turn, "SetCordon", admin_pb2.SetCordonRequest(**place, cordoned=True, reason="chaos"))
        if answer is not None:
            closed = time.time()
            await asyncio.sleep(turn.seconds)
            turn.evidence["cordons"].append(place | {"closed": closed, "opened": time.time()})
        await _call(turn, "SetCordon", admin_pb2.SetCordonRequest(**place, reason="chaos"))
    return answer is not None and _name(place)


def _name(place):
    return "/".join(filter(None, place.values()))


async def _start_an_at_most_once_job(turn, on_a_worker):
    """Return its run, or None if none comes soon."""
    name = f"once-{secrets.token_hex(6)}"
    if on_a_worker:
        order = host_work.lasting(name, _JOB_SECONDS, turn.fleet.host_journal)
    else:
        order = workload.order(name, seconds=_JOB_SECONDS)
    order.entry["at_most_once"] = order.message.template.at_most_once = True
    try:
        ids = await asyncio.wait_for(turn.traffic.submit(name, [order], user=USER), _JOB_SECONDS)
    except TimeoutError:
        return None
    (job,) = await turn.traffic.watch(ids, lambda jobs: jobs[0].runs, _JOB_SECONDS)
    return job.runs[-1] if job.runs else None


@contextmanager
def _paused(member):
    process = member.process
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


async def _give_up(turn):
    """It aims at a job of its own that may run at most once, and hits whatever else is there."""
    fleet, dice = turn.fleet, turn.dice
    if not fleet.upgraded.is_set():
        return None
    on_a_worker = fleet.whole and dice.random() < 0.6
    run = await _start_an_at_most_once_job(turn, on_a_worker)
    names = host_work.WORKERS if on_a_worker else fleet.clusters
    aim = run and (run.node if on_a_worker else run.cluster)
    name = aim if aim in names else dice.choice(names)
    member = fleet.member(name)
    place = {"cluster": host_work.CLUSTER, "node": name} if on_a_worker else {"cluster": name, "node": ""}
    taken = member, member.front, *member.front.relays, ("operator", place["cluster"])
    if not (member.serving and turn.is_free(*taken)):
        return None
    # Failing a cluster's jobs would take away those that other clients wait to see preempted.
    fail = on_a_worker and dice.random() < 0.3
    request = admin_pb2.GiveUpRequest(**place, fail=fail, request_id=secrets.token_hex(8), reason="chaos")
    with turn.using(*taken):
        with ExitStack() as silence:
            if on_a_worker and dice.random() < 0.5:  # The agent then knows that the host is silent, and drops it.
                member.front.reset()
                silence.enter_context(member.front.impaired("black-hole"))
            else:
                silence.enter_context(_paused(member))
            turn.evidence["give_ups"].append(noted := place | {"fail": fail, "asked": time.time()})
            while (reply := await _call(turn, "GiveUp", request)) is None and not (on_a_worker or request.force):
                request.force = time.time() > noted["asked"] + _FORCE_AFTER_SECONDS  # It still counts as ready.
                await asyncio.sleep(0.2)
            noted["answered"] = time.time()
            await asyncio.sleep(turn.seconds)
        noted["back"] = time.time()
        while await books.may_be_alive(fleet, place["cluster"]):
            if time.time() > noted["back"] + _PATIENCE_SECONDS:
                fleet.troubles.append(f"{_name(place)} never confirmed the end of the runs that were given up")
                break
            await asyncio.sleep(0.2)
        noted["confirmed"] = time.time()
    return reply is not None and reply.run_count and _name(place)


KINDS = {"cordon": Kind(5, _cordon), "give-up": Kind(3, _give_up)}
