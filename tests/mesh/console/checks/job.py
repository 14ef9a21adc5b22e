"""The page of a job or a group, and its files."""

import re
import sys

from playwright.sync_api import expect

from berth import GroupSpec, JobSpec
from tests.support.busy_fleet import real
from tests.support.simulated import reach

_WRITE = r"""
import os, random
os.mkdir("out")
for name, data in {b"a+b %41.html": b"<script>", b"big": random.Random(1).randbytes(5 << 20), b"empty": b"",
                   b"z\xff\"\r\n": b"last", **{b"n%03d" % n: b"" for n in range(200)}}.items():
    open(b"out/" + name, "wb").write(data)
os.symlink("big", "out/link")
"""


def test_a_failure_shows_its_runs_and_its_last_lines(user_page, ids):
    user_page.goto(f"/jobs/{ids['train-wide']}")
    expect(user_page.locator("#ending")).to_contain_text("failed with exit code 3")
    expect(user_page.locator("#timeline tbody tr")).to_contain_text(["failed, exit code 3"] * 2)
    expect(user_page.locator("#timeline rect.failed")).to_have_count(2)
    expect(user_page.locator("#use")).to_contain_text("Mean CPU")
    expect(user_page.locator("#log").get_by_text("the loss is not finite").last).to_be_in_viewport()


def test_a_waiting_job_says_why_at_once_and_its_estimate_follows(user_page, ids):
    address = f"/jobs/{ids['evaluate-detector']}"
    assert "Ask again once they have ended" not in user_page.request.get(address).text()
    user_page.goto(address)
    expect(user_page.locator("#why")).to_contain_text("waits for the success")
    expect(user_page.locator("#estimate")).to_contain_text("Ask again once they have ended")
    expect(user_page.locator("#pipeline .here")).to_contain_text("evaluate-detector")
    user_page.locator("#pipeline a", has_text=f"{ids['prepare-images']} prepare-images: succeeded").click()
    expect(user_page.locator("h1")).to_have_text("prepare-images")


def test_a_released_job_is_followed_through_its_run(user_page, user_client):
    job = user_client.submit(real("on-hold", "exec sleep 600", hold=True))
    try:
        user_page.goto(f"/jobs/{job}")
        user_page.get_by_role("button", name="Release").click()
        user_page.wait_for_url("**/jobs/act")
        user_page.get_by_role("button", name="Release").click()
        expect(user_page.locator("#job-state")).to_have_text("running")
        expect(user_page.locator("#use")).to_contain_text(re.compile(r"Memory\s*[\d.]+[KM]i of 64Mi"))
    finally:
        user_client.cancel(job)
    expect(user_page.locator("#ending")).to_contain_text("was cancelled by vision")


def test_a_sweep_shows_its_members_by_state_and_leads_to_its_first_failure(user_page, ids):
    user_page.goto(f"/jobs/{ids['tune-rate']}")
    expect(user_page.locator("#members")).to_contain_text("6 of 6 have ended")
    user_page.get_by_role("link", name="Failed 2").click()
    expect(user_page.locator("#members tbody tr")).to_have_text(
        [re.compile(rf"failed\s+Last lines\s+0\.1\s*{batch}\s") for batch in (32, 64)]
    )
    expect(user_page.locator("#members .lane .failed")).to_have_count(2)
    expect(user_page.locator("#log")).to_contain_text("lr 0.1 batch")
    user_page.get_by_role("link", name="See its last lines").click()
    expect(user_page.locator("#facts")).to_contain_text("lr=0.1")


def test_a_sweep_that_was_held_while_it_ran_can_be_released(user_page, user_client):
    sweep = user_client.submit(real("half-held", "exec sleep 600", group=GroupSpec(2, parallelism=1)))
    try:
        reach(user_client, sweep, "running")
        user_client.hold(sweep)
        user_page.goto(f"/jobs/{sweep}")
        expect(user_page.get_by_role("button", name="Release")).to_be_visible()
    finally:
        user_client.cancel(sweep)


def test_members_are_paged_both_ways_within_a_state(user_page, ids):
    user_page.goto(f"/jobs/{ids['ablate-layers']}?state=queued")
    indexes = user_page.locator("#members tbody th")
    for link, expected, other in (("Next", range(45, 60), "#later"), ("Previous", range(20, 45), "#earlier")):
        user_page.get_by_role("link", name=link).click()
        expect(indexes).to_have_text(list(map(str, expected)))
        expect(user_page.locator(other)).to_have_count(0)
    for query in ("state=asleep", "after=x"):
        assert user_page.request.get(f"/jobs/{ids['ablate-layers']}?{query}").status == 400


def test_another_users_job_shows_only_its_outline(user_page, ids):
    for name in ("train-policy", "pretrain-encoder", "finetune-accents"):
        reply = user_page.request.get(f"/jobs/{ids[name]}")
        assert reply.ok
        assert "Only they or an administrator" in reply.text()
        assert not re.search(rf'{name}|\.py|id="log"|/jobs/act|is missing', reply.text())
    for path in ("files", "file?path=x"):
        assert user_page.request.get(f"/jobs/{ids['train-policy']}/{path}").status == 403
    assert user_page.request.get("/jobs/999999").status == 404


def test_kept_files_are_listed_and_only_ever_downloaded(user_page, user_client, tmp_path):
    job = user_client.submit(JobSpec([sys.executable, "-c", _WRITE], requests={"cpu": "10m"}, keep=["out/**"]))
    assert user_client.wait(job, timeout=60).state == "succeeded"
    user_client.download(job, "out/big", to=tmp_path)
    user_page.goto(f"/jobs/{job}")
    with user_page.expect_download() as started:
        user_page.get_by_role("link", name="out/a+b %41.html").click()
    assert (started.value.suggested_filename, started.value.path().read_bytes()) == ("a+b _41.html", b"<script>")

    def body(text):
        reply = user_page.request.get(user_page.locator("td a", has_text=text).get_attribute("href"))
        assert reply.headers["content-type"] == "application/octet-stream"
        assert reply.headers["content-disposition"].startswith("attachment;")
        return reply.body()

    user_page.get_by_role("link", name="See all 205 files").click()
    expect(user_page.locator("main")).to_contain_text("out/link is a link to big")
    assert body("out/big") == (tmp_path / "out/big").read_bytes()
    assert body("out/empty") == b""
    user_page.get_by_role("link", name="Next").click()
    assert body("out/z") == b"last"
    for path in ("out/link", "out", "../token", ""):
        assert user_page.request.get(f"/jobs/{job}/file", params={"path": path}).status == 404
