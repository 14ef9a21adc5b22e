"""What surrounds the rules: the queue's demand, the ledger's fence, the command, the webhook and the settings."""

import asyncio
import json
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from berth_core.errors import InputError
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.limits import WHOLE_POOL, Limits
from berth_ledger import leases, scale_groups
from berth_ledger.db.open import open_ledger
from berth_ledger.scale_groups import Progress
from berth_runtime.config.autoscaling import ScaleAction
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config
from berth_runtime.state_dir import StateDir
from berth_submit.autoscaling.actions import deliver
from berth_submit.autoscaling.demand import short_of_room
from tests.support.core import make_shape
from tests.support.mesh import is_alive, wait_until

VALUES = {"id": "1f", "action": "up", "group": "a", "cluster": "east", "pool": "main", "count": 2, "reason": "$(x); 'y"}
RULE = {"name": "a", "cluster": "east", "minIdle": 1, "maxIdle": 2, "cooldownSeconds": 5}


@pytest.mark.parametrize("infeasible", [False, True])
@pytest.mark.parametrize(
    ("quotas", "expected"),
    [
        ({}, [2, 3, 4, 5, 6, 7, 8]),
        ({"ann": {"cpu": 3000}}, [2, 3, 6, 7, 8]),
        ({"default": {"count": 1}}, [6]),
        ({WHOLE_POOL: {"count": 3}}, [2, 6]),
    ],
)
def test_jobs_that_a_quota_would_hold_back_do_not_count(quotas, expected, infeasible):
    queue = JobQueue()
    queue.set_policy(Policy(quotas=Limits(quotas)))
    for job_id in range(1, 9):
        queue.add(job_id, "ann" if job_id < 6 else "bob", 0, SchedulingKey((make_shape(cpu=1000).encode(),)))
    queue.start([1])
    queue.set_infeasible((each, infeasible) for each in queue.key_queues.values())
    found = sorted(job.id for job in short_of_room(queue, queue.key_queues.values(), lambda _: True, set(), set()))
    assert found == expected


def test_only_the_lease_holder_stores_advice_and_only_on_the_history_that_it_read(tmp_path):
    async def check():
        state = StateDir(tmp_path / "state")
        state.prepare()
        ledger = open_ledger(Config(), state)
        try:
            fences = [(await ledger.write(leases.acquire, ["pool/p"], "seat", who))["pool/p"] for who in "xy"]
            first = {"a": Progress(None, "history", "report")}
            stored = [await ledger.write(scale_groups.record, "p", fence, first) for fence in (*fences, fences[1])]
            assert stored == [False, True, False]
        finally:
            await ledger.close()

    asyncio.run(check())


def run_script(script, *arguments, **settings):
    target = ScaleAction.model_validate({"command": [sys.executable, "-c", script, *map(str, arguments)], **settings})
    return asyncio.run(deliver(target, VALUES))


def test_a_command_gets_the_values_as_they_are_and_its_failure_is_told(tmp_path):
    script = "import os,sys; open(sys.argv[1],'w').write(sys.stdin.read()); sys.exit(os.environ['BERTH_SCALE_COUNT'])"
    assert run_script(script, tmp_path / "given") == ("failed", "the command exited with status 1", "2")
    assert json.loads((tmp_path / "given").read_text()) == VALUES
    missing = asyncio.run(deliver(ScaleAction(command=[str(tmp_path / "none")]), VALUES))
    assert missing.outcome == "failed"
    assert "No such file" in missing.detail


def test_a_command_that_hangs_is_ended(tmp_path):
    target = ScaleAction(
        command=["sh", "-c", 'echo $$ > "$0"; exec sleep 600', str(tmp_path / "pid")], timeoutSeconds=1
    )
    assert asyncio.run(deliver(target, VALUES)).outcome == "timed-out"
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_a_webhook_gets_the_values_and_its_token_and_is_not_followed_elsewhere(tmp_path):
    (tmp_path / "token").write_text("\ufeffsesame\r\n")
    seen = []

    async def answer(request):
        seen.append((request.headers["Authorization"], await request.json()))
        return web.Response(status=int(request.match_info["status"]), text="no\nroom", headers={"Location": "/200"})

    async def check():
        app = web.Application()
        app.router.add_post("/{status}", answer)
        async with Server(app, host="127.0.0.1") as server:
            urls = [str(server.make_url(f"/{status}")) for status in (200, 503, 307)]
            return [await deliver(ScaleAction(webhook=url, tokenFile=tmp_path / "token"), VALUES) for url in urls]

    done, refused, moved = asyncio.run(check())
    assert (done.outcome, moved.outcome) == ("done", "failed")
    assert refused == ("failed", "the webhook answered with status 503", "no room")
    assert seen == [("Bearer sesame", VALUES)] * 3


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"rules": [RULE, RULE]}, "has two rules"),
        ({"rules": [RULE | {"minIdle": 0}]}, r"rules\[0\].minIdle"),
        ({"rules": [RULE | {"minIdle": 3}]}, "maxIdle is below minIdle"),
        ({"rules": [RULE | {"cluster": "west"}]}, 'unknown cluster "west"; use one of: east'),
        ({"rules": [RULE | {"machine": {"cpu": 2}}]}, "both cpu and memory"),
        ({"rules": [RULE | {"machine": {"cpu": 2, "memory": "4GB"}}]}, "did you mean 4Gi"),
        ({"rules": [RULE], "action": {"command": "scale.sh up"}}, "expected a list"),
        ({"rules": [RULE], "action": {"webhook": "scale.example"}}, "not a web address"),
        ({"rules": [RULE], "action": {}}, "either command or webhook"),
    ],
)
def test_a_bad_section_is_explained(tmp_path, section, message):
    config = {"clusters": [{"name": "east", "connector": "local"}], "autoscaling": section}
    (tmp_path / "berth.yaml").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "berth.yaml")


def test_submit_imports_no_autoscaler_by_itself():
    script = "import sys, berth_submit.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "berth_submit.pool_leader" in loaded
    assert not {"berth_submit.autoscaling", "berth_core.autoscaling", "prometheus_client"}.intersection(loaded)
