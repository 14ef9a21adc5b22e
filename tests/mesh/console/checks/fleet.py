"""The fleet's map, cordons, and the page of sharing."""

import re

import pytest
from playwright.sync_api import expect

from berth_api.v1.submit_pb2 import ListNodesRequest
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from tests.support.users import bearer, channel_to


def test_the_map_has_every_node_in_its_state(user_page, mesh):
    user_page.goto("/fleet")
    expect(user_page.locator(".tile")).to_have_count(len(mesh.client().nodes().nodes))
    expect(user_page.get_by_title("h100-23: cordoned")).to_be_visible()
    expect(user_page.locator("#legend-cordoned")).to_contain_text(re.compile(r"1 node\s*8 GPUs"))
    user_page.locator("#cluster-west").get_by_role("link", name=re.compile(r"\d+ stranded")).click()
    west = mesh.client().nodes(cluster="west").nodes
    stranded = [node.name for node in west if node.stranded_gpus and not node.room_held]
    expect(user_page.locator("#nodes tbody th")).to_have_text(stranded)
    user_page.locator("#nodes tbody a").first.click()
    expect(user_page.locator("main")).to_contain_text("too little CPU")
    expect(user_page.locator("#jobs tbody tr").first).to_contain_text("running")
    expect(user_page.get_by_role("button", name="Cordon node")).to_have_count(0)


def test_a_cluster_s_nodes_are_found_by_name_and_a_page_past_the_end_is_the_last(user_page):
    user_page.goto("/fleet/east?q=H100-2&page=9")
    expect(user_page.locator("#nodes tbody th")).to_have_text([f"h100-2{digit}" for digit in range(4)])
    user_page.goto("/fleet/east?q=H100-2&state=cordoned")
    expect(user_page.locator("#nodes tbody th")).to_have_text(["h100-23"])


def test_the_api_lists_one_node_by_its_name(mesh):
    with channel_to(mesh.address) as channel:
        reply = SubmitServiceStub(channel).ListNodes(ListNodesRequest(node="a100-07"), metadata=bearer(mesh.token))
    assert ([(node.cluster, node.name) for node in reply.nodes], reply.next_page_token) == ([("west", "a100-07")], "")


def test_only_an_administrator_cordons_a_node(admin_page, user_page, site, mesh):
    form, origin = {"action": "cordon"}, {"Origin": site.url}
    assert user_page.request.post("/fleet/east/h100-00", form=form, headers=origin).status == 403
    admin_page.goto("/fleet/east/h100-00")
    try:
        admin_page.get_by_label("Reason").fill("a loose cable")
        admin_page.get_by_role("button", name="Cordon node", exact=True).click()
        expect(admin_page.locator("#heading .badge")).to_have_text("cordoned")
        assert "a loose cable" in mesh.cli("audit", "--since", "1h", "-o", "json").stdout
        admin_page.get_by_role("button", name="Uncordon node").click()
        expect(admin_page.locator("#heading .badge")).not_to_have_text("cordoned")
    finally:
        mesh.cli("nodes", "uncordon", "h100-00", "--cluster", "east")


def test_sharing_shows_causes_limits_and_hours(admin_page, user_page):
    admin_page.goto("/sharing?pool=gpu&resource=gpu")
    expect(admin_page.locator(".causes")).to_contain_text("quota")
    expect(admin_page.locator('[id="use-gpu/robotics"]')).to_contain_text("at its quota 48")
    expect(admin_page.locator(".key li")).to_have_count(3)
    user_page.goto("/sharing?pool=gpu&resource=gpu")
    expect(user_page.locator(".teams th")).to_have_text(["Whole pool", "vision"])
    expect(user_page.locator(".key li")).to_contain_text(["vision"])
    expect(user_page.locator(".key li")).to_have_count(1)


def test_sharing_shows_neither_the_default_as_a_team_nor_an_idle_share_as_exceeded(admin_page, mesh):
    mesh.client().set_limit("quota", "default", pool="gpu", amounts={"cpu": 9000})
    mesh.client().set_limit("share", "default", pool="gpu", amounts={"cpu": 8000})
    try:
        admin_page.goto("/sharing?pool=gpu")
        expect(robotics := admin_page.locator('[id="use-gpu/robotics"]')).to_contain_text("quota 9,000")
        expect(robotics).to_contain_text(re.compile("share 8,000.*share 24 has no effect", re.S))
        expect(admin_page.locator('[id="use-gpu/default"]')).to_have_count(0)
    finally:
        for kind in ("quota", "share"):
            mesh.client().delete_limit(kind, "default", pool="gpu")


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/fleet/north", 404, "no cluster"),
        ("/fleet/east/h100-99", 404, "no node"),
        ("/fleet/east?state=odd", 400, "stranded"),
        ("/fleet/east?page=x", 400, "a number"),
        ("/sharing?days=1000000", 400, "7, 30, 90"),
        ("/sharing?pool=odd", 404, "default, gpu"),
    ],
)
def test_a_wrong_address_is_explained(user_page, path, status, words):
    reply = user_page.request.get(path)
    assert (reply.status, words in reply.text()) == (status, True)
