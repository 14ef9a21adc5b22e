"""The pages for administrators. A form whose look is not in question is sent without drawing it."""

import html
import json
import re

from playwright.sync_api import expect

from berth import JobSpec
from tests.support.browser import assert_accessible
from tests.support.simulated import reach
from tests.support.users import client_with


def text_of(reply, status=200):
    assert reply.status == status, reply.text()
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", reply.text())).split())


def send(page, site, path, status=200, **form):
    return text_of(page.request.post(f"/admin/{path}", form=form, headers={"Origin": site.url}), status)


def read(page, path, status=200):
    return text_of(page.request.get(f"/admin/{path}"), status)


def test_a_secret_is_shown_once_and_an_error_keeps_what_was_typed(admin_page, site, mesh, browser_log):
    browser_log.allow("status of 400")
    admin_page.goto("/admin/tokens/create")
    for label, text in {"User": "nightly", "Lifetime": "soon", "Reason": "for <b>builds</b>"}.items():
        admin_page.get_by_label(label, exact=True).fill(text)
    admin_page.keyboard.press("Enter")
    expect(admin_page.locator("#lifetime-help")).to_contain_text("is not a duration")
    admin_page.get_by_label("Lifetime").fill("90d")
    admin_page.keyboard.press("Enter")
    secret = admin_page.locator("#secret").inner_text()
    with client_with(mesh, secret) as client:
        assert client.usage().user == "nightly"
    assert secret not in admin_page.url + json.dumps(admin_page.context.cookies()) + read(admin_page, "tokens")
    assert "nightly default user revoked" in send(admin_page, site, "tokens/revoke?user=nightly&name=default")
    trail = read(admin_page, "audit?target=nightly/default")
    assert re.search("token.revoke .* false → true .* token.create .* for <b>builds</b>", trail)
    assert "No acts to show" in read(admin_page, "audit?until=2001-01-01")
    assert "not a date" in read(admin_page, "audit?since=soon")


def test_limits_are_set_and_deleted_by_resource(admin_page, site, mesh):
    client, whose = mesh.client(), "kind=quota&pool=gpu&user=visitor"
    assert "16Gi" in send(admin_page, site, f"limits/set?{whose}", 400, memory="16GB")
    assert "is known" in send(admin_page, site, f"limits/set?{whose}", cpu="4", count="2", reason="a trial")
    assert "visitor count 2, cpu 4" in read(admin_page, "limits?pool=gpu")
    assert "choose at least one" in send(admin_page, site, f"limits/delete?{whose}", 400, reason="none chosen")
    for resource, rest in (("cpu", {"count": 2}), ("count", {})):
        send(admin_page, site, f"limits/delete?{whose}", **{f"delete:{resource}": "on"})
        assert client.limit("quota", "visitor", pool="gpu").own == rest


def test_a_pool_is_paused_and_a_cordon_is_lifted(admin_page, site, mesh):
    try:
        assert re.search(r"default\) paused", send(admin_page, site, "pools/pause?pool=default", reason="repairs"))
    finally:
        assert re.search(r"default\) active", send(admin_page, site, "pools/start?pool=default"))
    mesh.cli("nodes", "cordon", "west/a100-31")
    assert "a100-31" in read(admin_page, "cordons")
    rest = send(admin_page, site, "cordons/lift?cluster=west&node=a100-31", reason="mended")
    assert ("a100-31" in rest, "h100-23" in rest) == (False, True)


def test_a_plan_is_reviewed_applied_and_watched(admin_page, site, mesh):
    client = mesh.client()
    job = client.submit(JobSpec(["serve"], pool="gpu", requests={"cpu": "10m"}, movable=True))
    try:
        running = reach(client, job, "running")
        others = [node for node in client.nodes(cluster=running.cluster).nodes if node.name != running.node]
        target = max((node for node in others if not node.cordoned), key=lambda node: node.free["cpu"]).name
        moves = json.dumps({"moves": [{"pod": job, "workload": "any", "from": running.node, "to": target}]})
        assert "has no moves" in send(admin_page, site, "plans/new/given", 400, moves="moves: []")
        send(admin_page, site, "plans/new/given", cluster=running.cluster, moves=moves)
        plan = next(iter(client.plans()))
        assert "has 1 move to make" in read(admin_page, f"plans/{plan.id}/apply")
        admin_page.goto(f"/admin/plans/{plan.id}")
        expect(admin_page.locator(".graph")).to_contain_text("waiting, batch 1")
        assert_accessible(admin_page)
        send(admin_page, site, f"plans/{plan.id}/apply", reason="a trial")
        expect(admin_page.locator(".graph")).to_contain_text("done, batch 1")
        assert client.get(job).node == target
    finally:
        client.cancel(job)


def test_a_user_gets_the_refusals_of_the_api(user_page, site):
    for tab in ("limits", "cordons", "invitations", "plans", "audit"):
        assert "administrator" in read(user_page, tab, 403)
    for path in ("pools/stop?pool=gpu", "tokens/create", "cordons/lift?cluster=east", "invitations/cluster"):
        assert "administrator" in send(user_page, site, path, 403, user="vision", name="more", cluster="far")
