"""Runs Helm on the charts of deploy/helm."""

import json

from tests.support.kubernetes.programs import PROJECT
from tests.support.programs import run

NAMESPACES = {"scheduler": "berth-scheduler", "agent": "berth"}


def helm(action, part, values, *options, folder, status=0):
    """Helm's own files go in `folder`."""
    (folder / "values.json").write_text(json.dumps(values))
    release = [] if action == "lint" else [f"berth-{part}"]
    command = ["helm", action, *release, PROJECT / f"deploy/helm/berth-{part}", f"--values={folder}/values.json"]
    homes = {f"HELM_{kind}_HOME": str(folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    return run(*command, f"--namespace={NAMESPACES[part]}", *options, env=homes, status=status)
