"""What a pool's owner makes of several Samplers' words on the labels that count."""

import asyncio
from types import SimpleNamespace

import grpc

from berth_api.v1.sampler_pb2 import ScheduleResponse
from berth_core.queue.job_queue import JobQueue
from berth_core.syntax.selected_labels import NO_LABEL, SelectedLabels
from berth_runtime.proto_codec import write_selected
from berth_runtime.rpc.discovery import Members
from berth_submit.pool.dispatcher import Dispatcher

TIER = SelectedLabels(keys=frozenset({"tier"}))


async def start_sampler(words):
    async def schedule(requests, context):
        await context.send_initial_metadata(())
        while True:
            yield ScheduleResponse(selected_labels=write_selected(await words.get()))

    method = grpc.stream_stream_rpc_method_handler(schedule, response_serializer=ScheduleResponse.SerializeToString)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("berth.v1.SamplerService", {"Schedule": method})]
    )
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    return server, address


async def labels_after_each(turns):
    """Each turn names one of two Samplers, and what it says."""
    words, reported = [asyncio.Queue(), asyncio.Queue()], asyncio.Queue()
    servers, addresses = zip(*[await start_sampler(each) for each in words], strict=True)
    channels = {address: grpc.aio.insecure_channel(address) for address in addresses}
    discovery = SimpleNamespace(samplers=Members(addresses), decisions=Members())
    service = SimpleNamespace(tracer=None, metrics=None, discovery=discovery, channels=SimpleNamespace(to=channels.get))
    queue_cache = SimpleNamespace(
        pool=SimpleNamespace(name="main"),
        queue=JobQueue(),
        changed=asyncio.Event(),
        active=False,
        report_labels=reported.put_nowait,
    )
    running, found = asyncio.create_task(Dispatcher(service, queue_cache, None).run()), []
    try:
        for sampler, selected in turns:
            words[sampler].put_nowait(selected)
            found.append(await asyncio.wait_for(reported.get(), 60))
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        await asyncio.gather(*(each.close() for each in channels.values()), *(each.stop(0) for each in servers))
    return found


def test_a_sampler_that_has_not_heard_from_a_cluster_does_not_strip_the_labels_that_another_names():
    turns = [(0, TIER), (1, NO_LABEL), (0, NO_LABEL)]
    assert asyncio.run(labels_after_each(turns)) == [TIER, TIER, NO_LABEL]
