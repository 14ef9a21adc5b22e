"""The list of jobs, and actions on many of them."""

import re
from html import unescape

from playwright.sync_api import expect

from berth import GroupSpec
from tests.support.browser import assert_accessible
from tests.support.busy_fleet import real


def parked(name, **fields):
    return real(name, "true", hold=True, **fields)


def post(page, site, **form):
    """Return the text of the answer, and the hidden fields that confirm it."""
    text = page.request.post("/jobs/act", form=form, headers={"Origin": site.url}).text()
    fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', text)
    return text, {name: unescape(value) for name, value in fields}


def test_all_that_match_are_no_more_than_were_counted(user_page, user_client):
    single = user_client.submit(parked("bulk-single"))
    sweep = user_client.submit(parked("bulk-sweep", group=GroupSpec(completions=3)))
    other = user_client.submit(parked("spared"))
    user_page.goto("/jobs")
    user_page.get_by_label("Search by name or id").fill("bulk-")
    user_page.keyboard.press("Enter")
    user_page.wait_for_url("**/jobs?q=bulk-")
    expect(user_page.locator("tbody tr")).to_have_count(2)
    expect(user_page.get_by_role("link", name="Queued 4")).to_be_visible()
    user_page.get_by_label("Which jobs to act on").select_option("all")
    user_page.get_by_role("button", name="Cancel").click()
    expect(user_page.get_by_role("heading", level=1)).to_have_text("Cancel 4 jobs?")
    assert_accessible(user_page)
    late = user_client.submit(parked("bulk-late"))
    user_page.get_by_role("button", name="Cancel 4 jobs").click()
    expect(user_page.locator("#notice")).to_have_text("Cancelled 4 jobs.")
    states = [user_client.get(job).state for job in (single, sweep, other, late)]
    assert states == ["cancelled", "cancelled", "queued", "queued"]

    user_page.get_by_label(f"Select job {late}", exact=True).check()
    user_page.get_by_role("button", name="Change priority").click()
    user_page.get_by_label("New priority").fill("7")
    user_page.keyboard.press("Enter")
    user_page.get_by_role("button", name="Give 1 job priority 7").click()
    expect(user_page.locator("#notice")).to_have_text("Changed the priority of 1 job.")
    assert user_client.get(late).priority == 7
    user_client.cancel([late, other])


def test_a_sweep_that_has_grown_is_confirmed_again(user_page, user_client, site):
    sweep = user_client.submit(real("grows", "true", node_selector="nowhere=yes", group=GroupSpec(completions=3)))
    first, second, _ = (member.id for member in user_client.list(group=sweep))
    user_client.cancel(first)
    text, fields = post(user_page, site, action="retry", id=sweep)
    assert "Retry 1 job?" in text
    user_client.cancel(second)
    text, fields = post(user_page, site, **fields)
    assert "Retry 2 jobs?" in text
    assert user_client.get(first).state == "cancelled"
    post(user_page, site, **fields)
    assert [member.state for member in user_client.list(group=sweep)] == ["queued"] * 3
    for action, held in (("hold", True), ("release", False)):
        text, fields = post(user_page, site, action=action, scope="all", q="grows")
        assert f"{action.title()} 3 jobs?" in text
        post(user_page, site, **fields)
        assert user_client.get(sweep).held == held
    user_client.cancel(sweep)


def test_pages_hold_every_row_once_in_the_order_asked_for(user_page, user_client):
    sweep = user_client.submit(parked("paged", group=GroupSpec(completions=60)))
    names = [f"paged-{index}" for index in range(60)]
    for sort, expected in (("", names[::-1]), ("submitted", names), ("-name", sorted(names, reverse=True))):
        address, shown = f"/jobs?group={sweep}&sort={sort}", []
        while address:
            text = user_page.request.get(address).text()
            shown += re.findall(r">(paged-\d+)<", text)
            address = (link := re.search(r'href="([^"]*)" rel="next"', text)) and unescape(link[1])
        assert shown == expected
    user_client.cancel(sweep)


def test_a_failure_links_to_its_last_lines_and_a_mistake_is_explained(user_page, user_client, ids):
    failure = user_client.get(ids["tune-rate"]).group.first_failure.id
    assert f'href="/jobs/{failure}/log"' in user_page.request.get("/jobs?state=failed").text()
    assert "tune-rate" in user_page.request.get(f"/jobs?q={ids['tune-rate']}").text()
    for query in ("state=odd", "sort=odd", "group=odd", "after=odd", "labels=((", "q=x&user=someone"):
        assert 'class="note bad"' in user_page.request.get(f"/jobs?{query}").text(), query


def test_a_name_with_brackets_is_found_as_it_is_written(user_page, user_client):
    job = user_client.submit(parked("fit[lr=0.1]"))
    text = user_page.request.get("/jobs", params={"q": "fit[lr=0.1]"}).text()
    user_client.cancel(job)
    assert f'id="job-{job}"' in text
