"""One busy mesh and one browser. A test changes only jobs that it submits, and undoes what it does to the fleet."""

from types import SimpleNamespace
from urllib.parse import urljoin

import pytest

from tests.support.browser import AXE, BrowserLog, chromium, sign_in_link
from tests.support.busy_fleet import fill, fleet_config
from tests.support.mesh import Mesh
from tests.support.programs import skip_without
from tests.support.users import client_with


@pytest.fixture(scope="module")
def browser():
    skip_without("chromium")
    if not AXE.exists():
        pytest.skip("axe-core is not installed; run `make tools` with Node.js")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    with Mesh(folder, fleet_config(folder), console=True) as mesh:
        user_token, ids = fill(mesh)
        yield SimpleNamespace(mesh=mesh, user_token=user_token, ids=ids, url=urljoin(sign_in_link(mesh), "/")[:-1])


@pytest.fixture(scope="module")
def mesh(site):
    return site.mesh


@pytest.fixture(scope="module")
def ids(site):
    """The ids of the jobs of tests/support/busy_fleet.py, by name."""
    return site.ids


@pytest.fixture(scope="module")
def user_client(site):
    with client_with(site.mesh, site.user_token) as client:
        yield client


@pytest.fixture
def browser_log():
    yield (log := BrowserLog())
    assert not log.unexpected(), "\n".join(log.unexpected())


@pytest.fixture
def new_page(browser, site, browser_log):
    """Opens pages that have not signed in, each with cookies of its own. They take paths: `page.goto("/jobs")`."""
    contexts = []

    def open_page(**options):
        contexts.append(browser.new_context(**{"base_url": site.url} | options))
        browser_log.watch(contexts[-1])
        return contexts[-1].new_page()

    yield open_page
    for context in contexts:
        context.close()


@pytest.fixture(scope="module")
def cookies_of(browser, site):
    """Sessions last for the module, so a test that signs out uses `new_page` and `sign_in_link`."""
    sessions = {}

    def cookies(token):
        if token not in sessions:
            with browser.new_context() as context:
                page = context.new_page()
                page.goto(sign_in_link(site.mesh, token))
                page.wait_for_url("**/jobs", wait_until="commit")
                sessions[token] = context.storage_state()
        return sessions[token]

    return cookies


@pytest.fixture
def admin_page(new_page, cookies_of):
    return new_page(storage_state=cookies_of(None))


@pytest.fixture
def user_page(new_page, cookies_of, site):
    """The team "vision", which is no administrator."""
    return new_page(storage_state=cookies_of(site.user_token))
