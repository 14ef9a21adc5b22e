"""Debian's Chromium, driven by Playwright, and what is asked of every page of the console."""

import contextlib
import functools
import re

from playwright.sync_api import expect, sync_playwright

from tests.support.kubernetes.programs import PROJECT, find

AXE = PROJECT / ".tools/axe-core/node_modules/axe-core/axe.min.js"
PHONE = {"width": 390, "height": 844}
_FINDINGS = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
  .filter((found) => ["serious", "critical"].includes(found.impact))
  .flatMap((found) => found.nodes.slice(0, 3).map((node) => `${found.id}: ${node.html} ${node.failureSummary}`))"""

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        # The browser must reach nothing but loopback.
        rules = "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
        arguments = ["--no-proxy-server", f"--host-resolver-rules={rules}"]
        with playwright.chromium.launch(executable_path=find("chromium"), args=arguments) as browser:
            yield browser


def sign_in_link(mesh, token=None):
    """Return a link that signs one browser in, by default as the administrator."""
    env = {"BERTH_ADDRESS": mesh.address, "BERTH_TOKEN": token} if token else {}
    return re.search(r"https?://\S+", mesh.cli("console", "--no-open", env=env).stdout)[0]


class BrowserLog:
    """The errors of a test's pages. The browser logs each status of 400 or more, so a test allows those it asks for."""

    def __init__(self):
        self._errors, self._allowed = [], []

    def watch(self, context):
        context.on("console", lambda m: m.type == "error" and self._errors.append(f"{m.text} {m.location['url']}"))
        context.on("weberror", lambda raised: self._errors.append(f"uncaught: {raised.error}"))

    def allow(self, pattern):
        self._allowed.append(pattern)

    def unexpected(self):
        return [error for error in self._errors if not any(re.search(allowed, error) for allowed in self._allowed)]


def serious_findings(page):
    """The checker goes in through the debugger, so the page's policy stays as it is."""
    page.evaluate(f"() => {{ if (!window.axe) {{ {_axe_source()}\n}} }}")
    return page.evaluate(_FINDINGS)


def assert_accessible(page):
    findings = serious_findings(page)
    assert not findings, "\n".join([page.url, *findings])


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")


@functools.cache
def _axe_source():
    return AXE.read_text()
