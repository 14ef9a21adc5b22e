"""Stand-ins for the kubelets of a chaos run. They only pretend to run pods, and write down what they did.

Like real ones, they admit whatever is bound, carry on while the API server is away, and tell it afterwards.
"""

import asyncio
import json
import ssl
import time
from contextlib import AsyncExitStack, suppress

import aiohttp
from aiohttp import web

from tests.support.kubernetes.api import MERGE_PATCH
from tests.support.kubernetes.binding_watch import BOUND
from tests.support.kubernetes.objects import PODS

SCRIPT = "simulated.berth/"  # So that a job does the same in either kind of cluster.
FAILING_RANK = "chaos/failing-rank"  # The other members of its gang run until they are stopped.
_RETRY_SECONDS = 0.3
_STOP_SECONDS = 0.2  # At least, so that whatever does not wait for a kubelet gets ahead of it.
_UNITS = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


class _Pod:
    def __init__(self, pod):
        self.uid = pod["metadata"]["uid"]
        self.path = f"{PODS}/{pod['metadata']['name']}"
        self.marks = pod["metadata"]["annotations"]
        self.node = pod["spec"]["nodeName"]
        (self.container,) = pod["spec"]["containers"]
        self.admitted = time.time()
        self.changed, self.deleted = asyncio.Event(), asyncio.Event()

    def see(self, deleted):
        self.changed.set()
        if deleted:
            self.deleted.set()

    def script(self):
        """Return for how long it runs, which may be None for ever, and its exit code."""
        seconds = self.marks.get(f"{SCRIPT}duration")
        if not seconds or self.marks.get(FAILING_RANK) not in (None, self.marks.get("run.berth/gang-rank")):
            return None, 0
        return float(seconds), int(self.marks.get(f"{SCRIPT}exit-code", 0))

    def requests(self):
        cpu, memory = map(self.container["resources"]["requests"].get, ("cpu", "memory"))
        return {
            "cpu": int(cpu[:-1]) if cpu.endswith("m") else 1000 * int(cpu),
            "memory": int(memory[:-2]) * _UNITS[memory[-2:]] if memory.endswith("i") else int(memory),
            "pods": 1,
        }


class Kubelets:
    """An asynchronous context manager. `port` serves every container's log, which is empty."""

    def __init__(self, control_plane, troubles):
        self.journal = []
        self._control_plane = control_plane
        self._troubles = troubles
        self._pods = {}  # By UID, until they are gone.
        self._tasks = set()

    async def __aenter__(self):
        plane = self._control_plane
        async with AsyncExitStack() as stack:
            session = aiohttp.ClientSession(
                f"https://127.0.0.1:{plane.port}",
                connector=aiohttp.TCPConnector(ssl=plane.api.tls),
                headers={"Authorization": f"Bearer {plane.token}"},
                timeout=aiohttp.ClientTimeout(),
            )
            self._session = await stack.enter_async_context(session)
            logs = web.ServerRunner(web.Server(_empty_log, access_log=None))
            await logs.setup()
            stack.push_async_callback(logs.cleanup)
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls.load_cert_chain(plane.certificate, plane.key)
            await web.TCPSite(logs, "127.0.0.1", 0, ssl_context=tls).start()
            self.port = logs.addresses[0][1]
            self._start(self._follow())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()

    def _start(self, work):
        def ended(task):
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._troubles.append(f"a stand-in kubelet failed: {task.exception()!r}")

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    async def _follow(self):
        while True:
            listing = await self._call("GET", PODS, params=BOUND)
            for uid in self._pods.keys() - {pod["metadata"]["uid"] for pod in listing["items"]}:
                self._pods.pop(uid).see(deleted=True)
            for pod in listing["items"]:
                self._see(pod)
            query = BOUND | {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
            with suppress(aiohttp.ClientError, OSError):
                async with self._session.get(PODS, params=query) as reply:
                    while reply.ok and (line := await reply.content.readline()).endswith(b"\n"):
                        if (event := json.loads(line))["type"] == "ERROR":
                            break
                        self._see(event["object"])
                        if event["type"] == "DELETED":
                            self._pods.pop(event["object"]["metadata"]["uid"]).see(deleted=True)
            await asyncio.sleep(_RETRY_SECONDS)

    def _see(self, pod):
        if (uid := pod["metadata"]["uid"]) not in self._pods:
            self._pods[uid] = _Pod(pod)
            self._start(self._tend(self._pods[uid]))
        self._pods[uid].see(deleted="deletionTimestamp" in pod["metadata"])

    async def _tend(self, pod):
        if gang_map := pod.marks.get("run.berth/gang"):
            await self._await_config_map(pod, gang_map)
        if not pod.deleted.is_set():
            await self._run(pod)
        await pod.deleted.wait()
        if pod.uid in self._pods:
            await self._call("DELETE", pod.path, json={"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}})

    async def _await_config_map(self, pod, name):
        waiting = {"reason": "CreateContainerConfigError", "message": f'configmap "{name}" not found'}
        await self._report(pod, "Pending", waiting=waiting)
        while not pod.deleted.is_set():
            pod.changed.clear()
            if await self._call("GET", f"/api/v1/namespaces/default/configmaps/{name}"):
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(pod.changed.wait(), 10)

    async def _run(self, pod):
        seconds, exit_code = pod.script()
        began = _stamp(self._note(pod, "start", requests=pod.requests(), admitted=pod.admitted))
        told = self._start(self._report(pod, "Running", running={"startedAt": began}))
        try:
            await asyncio.wait_for(pod.deleted.wait(), seconds)
        except TimeoutError:
            reason = "failed" if exit_code else "completed"
        else:
            await asyncio.sleep(_STOP_SECONDS + float(pod.marks.get(f"{SCRIPT}stop-seconds", 0)))
            reason, exit_code = "cancelled", 143
        ending = {
            "exitCode": exit_code,
            "startedAt": began,
            "finishedAt": _stamp(self._note(pod, "end", reason=reason)),
        }
        await told
        await self._report(pod, "Failed" if exit_code else "Succeeded", terminated=ending)

    def _note(self, pod, event, **details):
        entry = {"event": event, "uid": pod.uid, "job": int(pod.marks["run.berth/job-id"]), "node": pod.node}
        self.journal.append(entry | details | {"time": (now := time.time())})
        return now

    async def _report(self, pod, phase, **state):
        container = {"name": pod.container["name"], "image": pod.container["image"], "state": state}
        status = {"phase": phase, "startTime": _stamp(pod.admitted), "containerStatuses": [container]}
        patch = {"metadata": {"uid": pod.uid}, "status": status | {"podIP": "127.0.0.1"}}
        await self._call("PATCH", f"{pod.path}/status", json=patch, headers={"Content-Type": MERGE_PATCH})

    async def _call(self, method, path, **options):
        """Repeat it until the server answers. Return None if the object is not there."""
        while True:
            with suppress(aiohttp.ClientError, OSError):
                async with self._session.request(method, path, **options) as reply:
                    if reply.ok:
                        return await reply.json()
                    if reply.status in (404, 409) and path != PODS:
                        return None
                    if reply.status in (400, 415, 422):
                        raise RuntimeError(f"{method} {path}: {await reply.text()}")
            await asyncio.sleep(_RETRY_SECONDS)


async def _empty_log(_):
    return web.Response()


def _stamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
