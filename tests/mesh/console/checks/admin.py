"""The pages for administrators. A form whose look is not in question is sent without drawing it."""

import html
import json
import re

from playwright.sync_api import expect

from berth import JobSpec
from tests.support.browser import assert_accessible
from tests.support.mesh import wait_until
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
    expect(admin_page.get_by_label("Lifetime")).to_be_focused()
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
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", trail)


def marked(reply):
    return re.findall(r'<p id="([^"]+)-help" class="error"', reply.text())


QUOTA = "limits/set?kind=quota&pool=gpu"


def test_an_error_stands_beside_its_field(admin_page, site, ids):
    for path, field, form in [
        ("tokens/create", "user", {"user": "a b", "name": "x"}),
        ("tokens/create", "name", {"user": "vision", "name": "a b"}),
        ("tokens/create", "name", {"user": "vision", "name": "test"}),
        ("tokens/create", "lifetime", {"user": "vision", "name": "x", "lifetime": "0s"}),
        ("pools/start?pool=gpu", "reason", {"reason": "x" * 1001}),
        ("invitations/cluster", "cluster", {"cluster": "a b"}),
        ("invitations/cluster", "cluster", {"cluster": "east"}),
        ("invitations/cluster", "labels", {"cluster": "far", "labels": "a!=b"}),
        ("invitations/cluster", "lifetime", {"cluster": "far", "lifetime": "400d"}),
        (QUOTA, "user", {"user": "a b", "cpu": "1"}),
        (QUOTA, "memory", {"user": "x", "cpu": "1", "memory": "16GB"}),
        (QUOTA, "others", {"user": "x", "others": "fpga=2"}),
        (QUOTA, "others", {"user": "x", "cpu": "1", "others": "cpu=2"}),
        ("limits/set?kind=share", "cpu", {"user": "x", "cpu": "0"}),
        ("plans/new/drain", "drain", {"cluster": "east", "drain": ","}),
        ("plans/new/drain", "drain", {"cluster": "east", "drain": "nope"}),
        ("plans/new/make-room", "job", {"job": "abc"}),
        ("plans/new/make-room", "job", {"job": ids["watch-inbox"]}),
        ("plans/new/given", "moves", {"cluster": "east", "moves": 'moves: [{pod: "1", workload: a, from: x, to: y}]'}),
    ]:
        reply = admin_page.request.post(f"/admin/{path}", form=form, headers={"Origin": site.url})
        assert marked(reply) == [field], (form, text_of(reply, reply.status))
    for query, field in {"since=soon": "since", "since=2026-03-02&until=2026-03-01": "until"}.items():
        assert marked(admin_page.request.get(f"/admin/audit?{query}")) == [field]
    assert re.search("User Show A user's name takes", read(admin_page, "tokens?user=a+b"))


def test_the_page_of_limits_follows_changes(admin_page, mesh):
    admin_page.goto("/admin/limits?pool=gpu")
    mesh.client().set_limit("quota", "newcomer", pool="gpu", amounts={"cpu": 7})
    try:
        expect(admin_page.locator("#limits-newcomer")).to_contain_text("7 CPU")
    finally:
        mesh.client().delete_limit("quota", "newcomer", pool="gpu")


def test_a_cluster_is_invited_again_with_its_pool_and_is_revoked(admin_page, site, mesh):
    def listed():
        return [each.name for each in mesh.client().clusters()]

    try:
        made = send(admin_page, site, "invitations/cluster", cluster="edge", pool="gpu", labels="tier=spot")
        assert "--join-token-file edge.token" in made
        wait_until(lambda: "edge" in listed())
        admin_page.goto("/admin/invitations")
        admin_page.get_by_role("link", name="Invite again edge").click()
        expect(admin_page.get_by_label("Pool")).to_have_value("gpu")
        expect(admin_page.get_by_label("Labels")).to_have_value("tier=spot")
    finally:
        send(admin_page, site, "invitations/revoke?cluster=edge", reason="not needed")
        wait_until(lambda: "edge" not in listed())
    assert re.search("cluster.revoke edge .* not needed", read(admin_page, "audit?target=edge"))


def test_limits_are_set_and_deleted_by_resource(admin_page, site, mesh):
    client, whose = mesh.client(), "kind=quota&pool=gpu&user=visitor"
    assert "16Gi" in send(admin_page, site, f"limits/set?{whose}", 400, memory="16GB")
    assert "is known" in send(admin_page, site, f"limits/set?{whose}", cpu="4", count="2", reason="a trial")
    assert "visitor 2 jobs, 4 CPU" in read(admin_page, "limits?pool=gpu")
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


def test_plans_consolidate_and_make_room(admin_page, site, mesh):
    client, jobs = mesh.client(), []
    west = client.nodes(cluster="west").nodes
    empty = [node.name for node in west if node.free["cpu"] == node.capacity["cpu"] and not node.room_held][:2]

    def submit(nodes, cpu, **fields):
        selector = f"kubernetes.io/hostname in ({','.join(nodes)})"
        jobs.append(client.submit(JobSpec(["x"], pool="gpu", requests={"cpu": cpu}, node_selector=selector, **fields)))
        return jobs[-1]

    try:
        source = reach(client, mover := submit(empty, 1, movable=True), "running").node
        (target,) = set(empty) - {source}
        reach(client, submit([target], 1), "running")
        admin_page.goto(f"/fleet/west/{source}")
        admin_page.get_by_role("link", name="Plan to empty it").click()
        expect(admin_page.get_by_label("Nodes")).to_have_value(source)
        expect(admin_page.get_by_label("Cluster")).to_have_value("west")
        shown = send(admin_page, site, "plans/new/consolidate", cluster="west")
        assert f"job {mover} {source} {target} 1 waiting" in shown
        assert "cancelled" in send(admin_page, site, f"plans/{client.plans()[0].id}/cancel")
        shown = send(admin_page, site, "plans/new/make-room", job=(large := submit([source], 32)))
        assert f"job {mover} {source} {target} 1 waiting" in shown
        send(admin_page, site, f"plans/{client.plans()[0].id}/apply")
        assert reach(client, large, "running").node == source
    finally:
        for job in jobs:
            client.cancel(job)
    assert re.search(
        r"nothing would be gained.* Job \d+ stays",
        send(admin_page, site, "plans/new/consolidate", 409, cluster="local"),
    )


def test_a_user_gets_the_refusals_of_the_api(user_page, site):
    for tab in ("limits", "cordons", "invitations", "plans", "audit"):
        assert "administrator" in read(user_page, tab, 403)
    for path in ("pools/stop?pool=gpu", "tokens/create", "cordons/lift?cluster=east", "invitations/cluster"):
        assert "administrator" in send(user_page, site, path, 403, user="vision", name="more", cluster="far")
