"""Submitting by the form, a manifest or a copy."""

import json
import re

from playwright.sync_api import expect

A_JOB = re.compile(r"/jobs/\d+$")


def submit(page):
    page.get_by_role("button", name="Submit", exact=True).click()


def test_a_form_keeps_what_was_typed_and_a_copy_asks_for_what_it_lacks(user_page, user_client, browser_log):
    browser_log.allow("400")
    user_page.goto("/submit")
    user_page.locator("#command").fill('echo "$WORD"\necho second')
    user_page.get_by_label("Run it in a shell").check()
    user_page.locator("#memory").fill("lots")
    user_page.get_by_text("Variables and files").click()
    user_page.locator("#env").fill("WORD=first\nOTHER=x")
    submit(user_page)
    expect(user_page.locator("#memory-help.error")).to_contain_text("lots")
    expect(user_page.locator("#memory")).to_be_focused()
    user_page.locator("#memory").fill("16Mi")
    submit(user_page)
    expect(user_page).to_have_url(A_JOB)
    job = user_page.url.rpartition("/")[2]
    user_client.wait(job, timeout=60)
    assert b"".join(chunk.data for chunk in user_client.logs(job)) == b"first\nsecond\n"

    user_page.goto(f"/submit?from={job}")
    expect(user_page.locator("#memory")).to_have_value("16Mi")
    submit(user_page)
    expect(user_page.locator("#env-help.error")).to_contain_text("has no value")
    user_page.locator("#env").fill("WORD=copied")
    submit(user_page)
    expect(user_page.locator("#log-lines > div")).to_have_text(["copied", "second"])


def test_a_manifest_shows_its_warnings_and_a_reload_submits_nothing(user_page, user_client):
    container = {"name": "main", "command": ["true"]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pasted"}, "spec": {"containers": [container]}}
    user_page.goto("/submit/manifest")
    user_page.locator("#manifest").fill(json.dumps(pod, indent=2))
    submit(user_page)
    expect(user_page.locator("main")).to_contain_text("requests no resources")
    user_page.reload()
    (job,) = user_client.list(name="pasted")
    expect(user_page.locator("h1")).to_have_text(f"Submitted job {job.id}")
