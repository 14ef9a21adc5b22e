"""Signing in and out."""

from playwright.sync_api import expect

from berth_console.api import RefusalError
from berth_console.rendering import templates
from tests.support.browser import serious_findings, sign_in_link
from tests.support.users import make_token, revoke_token
from tests.support.visitor import Visitor


def test_a_token_leads_back_to_the_page_that_was_wanted_until_signing_out(new_page, site, browser_log):
    browser_log.allow("403")
    (page := new_page()).goto("/jobs?state=failed")
    page.get_by_label("Token").fill("mistyped")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("does not accept this token")
    assert not serious_findings(page)
    page.get_by_label("Token").fill(f" {site.user_token} ")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{site.url}/jobs?state=failed")
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], site.user_token in cookie["value"]) == (True, "Lax", False)

    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_url(f"{site.url}/sign-in")
    assert Visitor(site.url).open("/jobs", Cookie=f"{cookie['name']}={cookie['value']}").status == 303


def test_a_link_signs_in_once_and_revoking_its_token_ends_the_session(mesh):
    link = sign_in_link(mesh, token := make_token(mesh, "guest", "door"))
    first, second = Visitor(link), Visitor(link)
    assert token not in link
    assert first.open(link).location == first.open("/").location == "/jobs"
    assert "has been used" in second.open(link).text
    missing = first.open("/nowhere")
    assert (missing.status, "guest" in missing.text, "no page at this address" in missing.text) == (404, True, True)
    assert first.open("/jobs", Host="elsewhere.example").status == 421
    assert "only as yourself" in mesh.cli("--as", "guest", "console", check=False).stderr

    revoke_token(mesh, "guest", "door")
    assert first.open("/jobs").location.startswith("/sign-in?")
    assert link.partition("=")[2] not in mesh.log("console")


def test_a_page_that_waited_for_berth_shows_its_answer_even_if_that_is_a_refusal(user_page, browser_log):
    browser_log.allow("404|503")
    silence = RefusalError(503, "Berth does not answer")
    waiting = templates.get_template("refusal.html").render(refusal=silence, me=None, is_form=False)
    user_page.clock.install()
    user_page.route(
        "**/jobs/999999999", lambda route: route.fulfill(status=503, content_type="text/html", body=waiting), times=1
    )
    user_page.goto("/jobs/999999999")
    expect(user_page.locator("#contact")).to_contain_text("does not answer")
    user_page.clock.fast_forward(3000)
    expect(user_page.get_by_role("heading")).to_have_text("Not found")
    expect(user_page.get_by_role("button", name="Sign out")).to_be_visible()


def test_a_page_whose_stream_never_begins_says_so(user_page):
    user_page.clock.install()
    user_page.route("**/jobs", lambda route: route.continue_() if route.request.is_navigation_request() else None)
    user_page.goto("/jobs")
    user_page.clock.fast_forward(90_000)
    expect(user_page.locator("#contact")).to_contain_text("is silent")
