"""A job's log."""

from playwright.sync_api import expect

from tests.support.browser import PHONE, sign_in_link
from tests.support.busy_fleet import real


def shown(page):
    return page.locator("#log-lines > div").all_text_contents()


def waiting_for(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


def test_a_long_log_opens_at_its_end_and_is_searched_and_downloaded(user_page, user_client):
    job = user_client.submit(real("long", r"seq 1000000; printf '10%%\r\033[32m100%%\033[0m <b> \377\r\n'"))
    user_client.wait(job, timeout=60)
    user_page.goto(f"/jobs/{job}/log")
    expect(user_page.locator("#log-status")).to_have_text("Complete")
    expect(user_page.locator("#log-lines > div").last).to_be_in_viewport()
    user_page.get_by_role("button", name="Show earlier lines").click()
    expect(user_page.locator("#log-lines")).to_contain_text("999200")
    *numbers, last = shown(user_page)
    assert last == "100% <b> \ufffd"
    assert numbers == [str(n) for n in range(1_000_001 - len(numbers), 1_000_001)]
    assert len(numbers) < 1100

    user_page.get_by_label("Text to find").fill("654321")
    user_page.keyboard.press("Enter")
    user_page.get_by_role("link", name="654,321").click()
    expect(user_page.locator(".found")).to_have_text("654321")
    expect(user_page.locator(".found")).to_be_in_viewport()
    user_page.get_by_role("button", name="Go to the end").click()
    expect(user_page.locator("#log-lines > div").last).to_have_text(last)

    reply = user_page.request.get(f"/jobs/{job}/log/download")
    assert reply.headers["content-disposition"].startswith("attachment")
    assert reply.body() == b"".join(chunk.data for chunk in user_client.logs(job))


def test_a_log_says_how_its_job_ended_and_keeps_its_end_in_a_smaller_window(user_page, user_client):
    job = user_client.submit(real("wide", "seq -f %0100g 99; exit 5"))
    user_page.goto(f"/jobs/{job}/log")
    expect(user_page.locator("#ending")).to_contain_text("failed with exit code 5")
    expect(user_page.locator("#log-status")).to_have_text("Complete")
    # The browser may report the scroll to the end only after the lines have wrapped anew.
    user_page.locator("#log-view").evaluate("view => { onresize = () => view.dispatchEvent(new Event('scroll')) }")
    user_page.set_viewport_size(PHONE)
    expect(user_page.locator("#log-lines > div").last).to_be_in_viewport(ratio=0.9)


def test_following_resumes_leaves_the_reader_alone_and_ends_with_the_session(new_page, site, user_client, tmp_path):
    steps = ["seq 200; printf 20", "echo 1; seq 202 300", "seq 301 400", "true"]
    job = user_client.submit(
        real("live", "; ".join(f"{s}; {waiting_for(tmp_path / str(n))}" for n, s in enumerate(steps)))
    )
    page = new_page()
    page.goto(sign_in_link(site.mesh, site.user_token))
    page.wait_for_url("**/jobs")
    page.goto(f"/jobs/{job}/log")
    last = page.locator("#log-lines > div").last
    expect(page.locator("#log-lines > div")).to_have_count(201)
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # The stream is opened anew.
    (tmp_path / "0").touch()
    expect(last).to_have_text("300")
    expect(last).to_be_in_viewport()

    page.locator("#log-view").evaluate("view => view.scrollTop = 0")
    (tmp_path / "1").touch()
    expect(last).to_have_text("400")
    assert page.locator("#log-view").evaluate("view => view.scrollTop") == 0
    assert shown(page) == [str(n) for n in range(1, 401)]

    page.request.post("/sign-out", headers={"Origin": site.url}, max_redirects=0)
    expect(page.locator("#log")).to_have_count(0)
    user_client.cancel(job)
