"""Reads the Grafana dashboard, and asks a Prometheus what Grafana would ask it."""

import json
import math
import re
import time

from tests.support.kubernetes.programs import PROJECT

DASHBOARD = json.loads((PROJECT / "deploy/grafana/berth.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}


def choices(prometheus, variable):
    metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", VARIABLES[variable]["query"]).groups()
    return {series[label] for series in prometheus.get("series", **{"match[]": metric})}


def read_panels(prometheus, pool=VARIABLES["pool"]["allValue"]):
    """Return, by each panel's title and then by legend, the latest values. A query with no finite value gives None."""
    return {panel["title"]: _read_panel(prometheus, panel, pool) for panel in PANELS}


def _read_panel(prometheus, panel, pool):
    shown, now = {}, time.time()
    for target in panel["targets"]:
        query = target["expr"].replace("$pool", pool).replace("$__rate_interval", "10m")
        if target["instant"]:
            found = [(each["metric"], each["value"]) for each in prometheus.get("query", query=query)["result"]]
        else:
            result = prometheus.get("query_range", query=query, start=now - 1, end=now, step=1)["result"]
            found = [(each["metric"], each["values"][-1]) for each in result]
        if not found or not all(math.isfinite(float(value)) for _, (_, value) in found):
            return None
        for labels, (_, value) in found:
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}").format_map(labels)
            assert legend not in shown, f"{panel['title']} has two series named {legend}"
            shown[legend] = float(value)
    return shown
