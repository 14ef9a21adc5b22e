"""What is closed to new runs, and opening it again."""

from collections.abc import Mapping
from typing import Any

from berth_api.v1 import admin_pb2 as pb
from berth_console.pages.admin.forms import PAGE_SIZE, Form, Typed, change, query_of
from berth_console.routing import Done, page
from berth_console.visit import Visit


@page("/admin/cordons", "admin/cordons.html")
async def cordons(visit: Visit) -> Mapping[str, Any]:
    found = await visit.api.call(pb.ListCordonsRequest(page_size=PAGE_SIZE, page_token=query_of(visit)["page"]))
    return {"cordons": found.cordons, "following": found.next_page_token}


@change("/admin/cordons/lift")
async def lift(visit: Visit, query: Typed) -> Form:
    cluster, node = query["cluster"], query["node"]
    what = f'the node "{cluster}/{node}"' if node else f'the cluster "{cluster}"'

    async def run(typed: Typed) -> Done:
        await visit.api.call(pb.SetCordonRequest(cluster=cluster, node=node, cordoned=False, reason=typed["reason"]))
        return Done("/admin/cordons", f"Lifted the cordon on {what}.")

    explanation = "It takes new runs again, unless another cordon covers it."
    return Form(f"Lift the cordon on {what}", explanation, "Lift the cordon", "/admin/cordons", run)
