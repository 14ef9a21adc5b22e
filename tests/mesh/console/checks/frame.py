"""What holds for every page."""

import os
import re
import signal
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from berth import GroupSpec
from tests.support.browser import PHONE, scrolls_sideways, serious_findings
from tests.support.busy_fleet import real

HOSTILE = "</pre></textarea>\"'><img id=planted src=x onerror=alert(1)>{{7*7}}"
_LINKS = """[...document.querySelectorAll("a[href]:not([download])")]
  .map((link) => new URL(link.getAttribute("href"), location).href)"""


def kind_of(address):
    """Addresses that differ only in ids, nodes or the values of filters are one kind of page."""
    parts = urlsplit(address)
    return re.sub(r"\d+", "0", re.sub(r"^/fleet/[^/]+(/.)?.*", r"/fleet/-\1", parts.path)), *parse_qs(parts.query)


def walk(page, origin, *paths):
    """Show a page of each path that links lead to, and yield it. Other links of a new kind must answer too."""
    waiting = [origin + path for path in paths]
    seen = set(map(kind_of, waiting))
    shown = {kind[0] for kind in seen}
    for address in waiting:
        assert page.goto(address).ok, address
        yield address.removeprefix(origin)
        for link in page.evaluate(_LINKS):
            if link.startswith(f"{origin}/") and (kind := kind_of(link)) not in seen:
                seen.add(kind)
                reply = page.request.get(link)
                assert reply.ok, f"{address} links to {link}"
                if kind[0] not in shown and reply.headers["content-type"].startswith("text/html"):
                    shown.add(kind[0])
                    waiting.append(link)


def test_an_administrators_pages_are_accessible(admin_page, site, ids):
    jobs = [f"/jobs/{ids[name]}" for name in ("train-wide", "evaluate-detector")]
    findings = {path: serious_findings(admin_page) for path in walk(admin_page, site.url, "/jobs", *jobs)}
    assert {"/fleet", "/sharing", "/submit", "/admin"} <= findings.keys()
    assert not any(findings.values()), "\n".join(f"{path}: {one}" for path in findings for one in findings[path])


def test_a_users_pages_are_accessible_in_the_dark_on_a_phone(user_page, site, ids):
    user_page.emulate_media(color_scheme="dark")
    user_page.set_viewport_size(PHONE)
    jobs = [f"/jobs/{ids[name]}" for name in ("tune-rate", "train-baseline")]
    findings = {
        path: serious_findings(user_page) + ["it scrolls sideways"] * scrolls_sideways(user_page)
        for path in walk(user_page, site.url, "/jobs", *jobs)
    }
    assert {"/fleet", "/sharing", "/submit"} <= findings.keys()
    assert not [path for path in findings if path.startswith("/admin")]
    assert not any(findings.values()), "\n".join(f"{path}: {one}" for path in findings for one in findings[path])


def test_the_checks_see_a_fault(user_page, browser_log):
    user_page.goto("/submit")
    user_page.evaluate("document.querySelector('main').innerHTML = '<button></button><p style=\"color: red\">text</p>'")
    assert any(finding.startswith("button-name") for finding in serious_findings(user_page))
    assert "Content Security Policy" in "".join(browser_log.unexpected())
    browser_log.allow("Content Security Policy")


def test_what_users_write_stays_text(user_page, user_client):
    fields = {"env": {"TEXT": "{text}"}, "annotations": {"note": HOSTILE}, "group": GroupSpec(grid={"text": [HOSTILE]})}
    sweep = user_client.submit(real(HOSTILE, 'echo "$TEXT"; exit 1', **fields))
    user_client.wait(sweep, timeout=60)
    (member,) = user_client.list(group=sweep)
    for path in ("/jobs", f"/jobs/{sweep}", f"/jobs/{member.id}", f"/submit?from={sweep}", f"/jobs/{member.id}/log"):
        user_page.goto(path)
        if not path.startswith("/submit"):
            expect(user_page.locator("main")).to_contain_text(HOSTILE)
        assert not user_page.locator("#planted").count(), path


@pytest.mark.parametrize("path", ["/jobs", "/static/console.js", "/nowhere"])
def test_every_answer_has_a_strict_policy(user_page, path):
    headers = user_page.request.get(path).headers
    assert "default-src 'none'" in (policy := headers["content-security-policy"])
    assert "frame-ancestors 'none'" in policy
    assert not re.search(r"unsafe|\*|http|data:", policy)
    assert headers["x-content-type-options"] == "nosniff"


def test_a_change_from_another_site_is_refused(user_page, site, mesh, ids):
    form = {"action": "cancel", "id": ids["label-archive"]}
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
        assert user_page.request.post("/jobs/act", form=form, headers=headers).status == 403
    assert user_page.request.post("/jobs/act", form=form, headers={"Origin": site.url}).ok  # It asks to confirm.
    assert mesh.client().get(ids["label-archive"]).state == "queued"


def test_lost_contact_is_announced_and_the_page_recovers(user_page, user_client, mesh, browser_log):
    browser_log.allow("net::ERR_")
    user_page.goto("/jobs")
    supervisor = mesh.pids()["supervisor"]
    os.kill(supervisor, signal.SIGSTOP)  # Or the console might be back before the page has looked.
    try:
        os.kill(mesh.pids()["console"], signal.SIGKILL)
        expect(user_page.locator("#contact")).to_contain_text("no contact")
        user_client.submit(real("sent-meanwhile", "true"))
    finally:
        os.kill(supervisor, signal.SIGCONT)
    expect(user_page.locator("main")).to_contain_text("sent-meanwhile")
    expect(user_page.locator("#contact")).to_be_empty()
