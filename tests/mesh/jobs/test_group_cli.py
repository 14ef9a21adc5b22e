"""Groups through the command line and the clients, against one mesh that runs real processes."""

import asyncio
import json
import os
import pty
import re
import signal

import pytest

import berth
from berth import GroupSpec, LogChunk
from berth.cli.jobs.views.groups import describe_indexes
from berth.cli.jobs.views.log_writer import LogWriter
from tests.support.jobs import shell, too_large, until_exists

MESH_CONFIG = {"clusters": [{"name": "here", "connector": "local", "capacity": {"cpu": 8}}]}
SMALL = {"cpu": "10m"}


def test_run_prefixes_lines_and_exits_with_the_first_failure(mesh):
    script = 'i=$JOB_COMPLETION_INDEX; printf "a$i\\nb$i"; exit $((i == 0 ? 0 : 6 + i))'
    result = mesh.cli("run", "--count", 3, "--parallelism", 1, "--", "sh", "-c", script, check=False)

    assert sorted(result.stdout.splitlines()) == [f"[{i}] {word}{i}" for i in range(3) for word in "ab"]
    assert result.returncode == 7
    assert re.search(r"first failure: index 1, job \S+, failed with exit code 7", result.stderr)
    assert mesh.cli("run", "--parallelism", 2, "--", "true", check=False).returncode == 2


def test_a_grid_gives_each_member_its_values_shows_them_and_keeps_them_over_a_retry(mesh, tmp_path):
    odd = '$$ "$(HOME)" {C}\\1\x1b'
    (tmp_path / "rows.csv").write_text('word;;\r\nplain;;\r\n"' + odd.replace('"', '""') + '";;\r\n', "utf-16")
    script = f'printf "%s|%s|%s\\n" "$1" "$W" {{other}}; [ "$1" = 1 ] || [ -e {tmp_path}/fixed ]'
    options = "--each", tmp_path / "rows.csv", "--grid", "C=0.10,1", "--env", "W={word}", "--parallelism", 1
    result = mesh.cli("run", *options, "--", "sh", "-c", script, "sh", "{C}", check=False)

    shown = r"""$'$$ "$(HOME)" {C}\\1\033'"""
    assert sorted(result.stdout.splitlines()) == [
        "[0 word=plain C=0.10] 0.10|plain|{other}",
        "[1 word=plain C=1] 1|plain|{other}",
        f"[2 word={shown} C=0.10] 0.10|{odd}|{{other}}",
        f"[3 word={shown} C=1] 1|{odd}|{{other}}",
    ]
    assert "first failure: index 0 (word=plain C=0.10), job" in result.stderr
    client = mesh.client()
    *_, group = client.list(groups=True)
    members = list(client.list(group=group.id))
    assert group.group.grid_keys == ("word", "C")
    assert [job.values for job in members] == [{"word": word, "C": c} for word in ("plain", odd) for c in ("0.10", "1")]
    assert client.get(members[2].id).details.containers[0].command[-1] == "0.10"
    assert mesh.cli("list", group.id).stdout.endswith(f"word={shown} C=1\n")
    stranger = mesh.client(as_user="stranger")
    assert (stranger.get(members[0].id).values, stranger.get(group.id).group.grid_keys) == ({}, ())

    (tmp_path / "fixed").touch()
    client.retry(group.id)
    assert client.wait(group.id).state == "succeeded"
    assert b"".join(each.data for each in client.logs(members[2].id, run=2)) == f"0.10|{odd}|{{other}}\n".encode()


def test_ctrl_c_cancels_the_group(mesh):
    process = mesh.spawn("run", "--count", 3, "--parallelism", 1, "--", "sh", "-c", "echo up; exec sleep 60")
    assert process.stdout.readline() == "[0] up\n"
    process.send_signal(signal.SIGINT)

    assert process.wait(30) == 130
    group = mesh.json("list", "--groups")[-1]
    assert (group["state"], group["group"]["counts"]["cancelled"]) == ("cancelled", 3)


def test_a_failed_group_is_reported_and_retried(mesh, tmp_path):
    script = f"case $JOB_COMPLETION_INDEX in 1|2|4) [ -e {tmp_path}/fixed ] || exit 5;; esac; echo done"
    group = mesh.client().submit(shell(script, name="sweep", requests=SMALL, group=GroupSpec(5)))

    waited = mesh.cli("wait", group, check=False)
    assert waited.returncode == 3
    assert "2 succeeded, 3 failed" in waited.stdout
    assert re.search(r"first failure: index [124], job \S+, failed with exit code 5", waited.stderr)
    assert re.search(r"Failed indexes: +1-2,4\n", mesh.cli("get", group).stdout)
    assert mesh.json("get", group)["failed_indexes"] == [1, 2, 4]

    (tmp_path / "fixed").touch()
    assert mesh.json("retry", group, "--failed") == {"id": group, "count": 3}
    assert mesh.cli("wait", group).returncode == 0
    members = mesh.json("list", group)
    assert members == mesh.json("list", "--group", group)
    assert [(job["name"], job["index"], job["group_id"]) for job in members] == [
        (f"sweep-{index}", index, group) for index in range(5)
    ]
    assert [len(job["runs"]) for job in members] == [1, 2, 2, 1, 2]
    assert sorted(mesh.cli("logs", group).stdout.splitlines()) == [f"[{index}] done" for index in range(5)]
    assert "nothing to retry" in mesh.cli("retry", group).stderr


def test_watch_gives_the_members_events_and_a_bar_and_ends_with_the_group(mesh, tmp_path):
    client = mesh.client()
    events = client.watch(label_selector="test=watch")
    job = shell(until_exists(tmp_path / "go"), requests=SMALL, labels={"test": "watch"}, group=GroupSpec(3))
    group = client.submit(job)
    cursor = next(event.cursor for event in events if event.state == "running")
    script = mesh.spawn("watch", group, "-o", "json", "--cursor", cursor)
    screen, terminal = pty.openpty()
    person = mesh.spawn("watch", group, stdout=terminal, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "120"})
    shown = b""
    while b"3 running" not in shown:
        shown += os.read(screen, 4096)
    (tmp_path / "go").touch()
    while b"succeeded (3 succeeded)" not in shown:
        shown += os.read(screen, 4096)

    ends = [event["job_id"] for event in map(json.loads, script.stdout) if event["state"] == "succeeded"]
    assert sorted(ends[:-1]) == sorted(member.id for member in client.list(group=group))
    assert ends[-1] == group
    assert b"0/3" in shown
    assert (script.wait(30), person.wait(30)) == (0, 0)
    os.close(screen)
    os.close(terminal)


def test_cancel_by_filter_has_a_dry_run_and_leaves_a_record(mesh):
    client = mesh.client()
    group = client.submit(too_large(labels={"test": "bulk"}, group=GroupSpec(4)))
    other = client.submit(too_large())

    rehearsal = mesh.cli("cancel", "--label", "test=bulk", "--state", "queued", "--dry-run")
    assert rehearsal.stderr == "would cancel 4 jobs\n"
    assert client.get(group).group.counts["queued"] == 4
    done = mesh.json("cancel", "--label", "test=bulk", "--reason", "wrong input")
    assert done == {"ids": rehearsal.stdout.split(), "count": 4, "dry_run": False}
    assert re.search(r"Cancelled by: +\S+: wrong input", mesh.cli("get", done["ids"][0]).stdout)
    assert client.get(other).state == "queued"

    assert client.retry(group, failed_only=True) == 0
    assert client.retry(group) == 4
    story = mesh.cli("get", done["ids"][0]).stdout
    assert "Cancel withdrawn" in story
    assert "being cancelled" not in story


def test_a_missing_or_blank_filter_cancels_nothing(mesh):
    client = mesh.client()
    job = client.submit(too_large())

    assert mesh.cli("cancel", check=False).returncode == 2
    assert mesh.cli("cancel", "--state", "queued", "--user", "", check=False).returncode == 1
    for where in ({}, {"groups": True}, {"ids": None}, {"label_selector": " "}, {"states": ["queued"], "group": ""}):
        with pytest.raises(berth.InvalidRequestError, match="nothing was cancelled"):
            client.cancel_matching(**where)
    assert client.cancel_matching(ids=[]) == berth.CancelResult(ids=(), count=0)
    assert client.get(job).state == "queued"


def test_the_async_client_has_groups_too(mesh):
    async def scenario():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as client:
            limits = GroupSpec(3, parallelism=1, max_failed_indexes=0)
            group = await client.submit(shell("echo no; exit 2", requests=SMALL, group=limits))
            job = await client.wait(group, timeout=30)
            assert (job.state, job.exit_code, job.group.first_failure.index) == ("failed", 2, 0)
            chunks = [chunk async for chunk in client.logs(group)]
            assert (chunks[0].job_id, chunks[0].index) == (job.group.first_failure.id, 0)
            assert (await client.cancel_matching(group=group, dry_run=True)).count == 0
            assert "Stopped:" in mesh.cli("get", group).stdout
            assert await client.retry(group, failed_only=True) == 1

    asyncio.run(scenario())


def test_partial_lines_of_members_and_runs_stay_apart(capsysbinary):
    writer = LogWriter()
    for index, run, data in [(0, 1, b"he"), (1, 1, b"cut"), (0, 1, b"llo\n\nend"), (1, 2, b"again\n")]:
        writer.write(LogChunk(data=data, job_id="", index=index, run=run, cursor=""))
    writer.finish()

    assert capsysbinary.readouterr().out == b"[0] hello\n[0] \n[1] cut\n[1] again\n[0] end\n"


def test_a_long_list_of_indexes_says_what_it_leaves_out():
    assert describe_indexes(range(0, 200, 2), 150).endswith('96,98 and 100 more; "-o json" has all')
