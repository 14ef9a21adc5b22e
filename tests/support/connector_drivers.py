"""The drivers that put the simulated and local connectors through the contract."""

import asyncio
import json

from berth_connectors.factory import make_connector
from berth_runtime.config.schema import LocalCluster, SimulatedCluster
from tests.support.connector_contract import PATIENCE_SECONDS, Driver, ProcessDriver


class SimulatedDriver(Driver):
    def __init__(self, folder):
        super().__init__()
        self.state_dir = folder / "state"
        self.state_dir.mkdir()
        self.node_file = folder / "nodes.csv"
        self.node_file.write_text("name,cpu,memory,labels\na,4,8Gi,\nbroken,4,8Gi,simulated.berth/refuses=bad-disk\n")

    def make_connector(self):
        return make_connector(SimulatedCluster(name="sim", connector="simulated", nodes=self.node_file), self.state_dir)

    def pod(self, exit_code=None, **spec):
        return self.scripted_pod({} if exit_code is None else {"duration": 0.01, "exit-code": exit_code}, **spec)

    def scripted_pod(self, script, **spec):
        annotations = {f"simulated.berth/{key}": str(value) for key, value in script.items()}
        return {"metadata": {"annotations": annotations}, "spec": {"containers": [{"image": "any"}], **spec}}

    def journal(self, *events):
        lines = map(json.loads, (self.state_dir / "journal.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] in events]

    async def give_gpus(self, count):
        self.node_file.write_text(f"name,cpu,memory,gpu\na,4,8Gi,{count}\n")
        await self.restart()

    def gpu_pod(self, thousandths):
        return self.pod()

    async def device_seen(self, uid):
        return next(line["gpus"][0] for line in self.journal("start") if line["uid"] == uid)

    async def index_seen(self, uid):
        return next(line.get("index") for line in self.journal("start") if line["uid"] == uid)

    async def place_seen(self, uid):
        starts = self.journal("start")
        assert len({line["gang"] for line in starts}) == 1
        return next((line["rank"], line["size"]) for line in starts if line["uid"] == uid)

    def slow_stopping_pod(self, seconds, grace):
        return self.scripted_pod({"stop-seconds": seconds}, terminationGracePeriodSeconds=grace)

    def times_started(self, uid):
        return sum(line["uid"] == uid for line in self.journal("start"))


class LocalDriver(ProcessDriver):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.state_dir = folder / "state"
        self.state_dir.mkdir(exist_ok=True)
        self.settings = {}
        self.runner_settings = {}  # Those that a worker takes too.

    def make_connector(self):
        settings = self.settings | self.runner_settings
        return make_connector(LocalCluster(name="here", connector="local", **settings), self.state_dir)

    def pod(self, exit_code=None, **spec):
        ending = "exec sleep 300" if exit_code is None else f"exit {exit_code}"
        return self.shell_pod(f"echo $BERTH_RUN_ID >> '{self.folder}/starts'; {ending}", **spec)

    def script_pod(self, script, env=None, **spec):
        return super().script_pod(f"echo $BERTH_RUN_ID >> '{self.folder}/starts'; {script}", env, **spec)

    def shell_pod(self, script, **spec):
        return self.command_pod({"command": ["sh", "-c"], "args": [script.replace("$", "$$")]}, **spec)

    async def give_gpus(self, count):
        self.settings |= {"capacity": {"gpu": count}}
        await self.restart()

    def gpu_pod(self, thousandths):
        return self.shell_pod("echo $CUDA_VISIBLE_DEVICES ${BERTH_GPU_SHARE-whole}; exec sleep 300")

    async def first_words(self, uid):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not (log := await self.log(uid)).endswith(b"\n"):
                await asyncio.sleep(0.02)
        return log.decode().split()

    async def device_seen(self, uid):
        return (await self.first_words(uid))[0]

    def command_pod(self, container, annotations=None, **spec):
        return {"metadata": {"annotations": annotations or {}}, "spec": {"containers": [container], **spec}}

    def times_started(self, uid):
        starts = self.folder / "starts"
        return starts.read_text().split().count(uid) if starts.exists() else 0
