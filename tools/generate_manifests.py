"""Write the plain manifests of deploy/kubernetes from the charts of deploy/helm. With --check, only compare them."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MANIFESTS = ROOT / "deploy/kubernetes"
NAMESPACES = {"scheduler": "berth-scheduler", "agent": "berth"}
VALUES = {
    "scheduler": {
        "migration": "initContainer",
        "config": {
            "remoteClusters": {"main": {"address": "berth-agent.berth.svc:7444"}},
            "store": {"bucket": "s3://your-bucket/berth", "endpoint": "https://your-s3-server.invalid"},
        },
    },
    # Every optional right gets its file, and kustomization.yaml chooses among them.
    "agent": {"rights": {"karpenter": True, "gpuShareNamespace": "berth-gpus"}},
}
# Helm makes a release's namespace itself, so the charts have none.
NAMESPACE_FILES = {"scheduler": "namespace.yaml", "agent": "rbac.yaml"}
NAMESPACE = """\
apiVersion: v1
kind: Namespace
metadata:
  name: {}
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
"""
ONLY_FOR_HELM = re.compile(r"^ *annotations: \{(berth/config-checksum|helm\.sh/).*\n", re.MULTILINE)


def render(helm: str, part: str) -> dict[Path, str]:
    chart = f"deploy/helm/berth-{part}"
    command = [helm, "template", chart, f"--namespace={NAMESPACES[part]}", "--kube-version=1.30.0", "--values=-"]
    output = subprocess.check_output(command, cwd=ROOT, input=json.dumps(VALUES[part]), text=True)
    files = {NAMESPACE_FILES[part]: [NAMESPACE.format(NAMESPACES[part])]}
    for document in ONLY_FOR_HELM.sub("", output).split("---\n# Source: ")[1:]:
        source, _, text = document.partition("\n")
        files.setdefault(Path(source).name, []).append(text.strip() + "\n")
    header = f"# Generated from {chart} by tools/generate_manifests.py.\n"
    return {MANIFESTS / part / name: header + "---\n".join(documents) for name, documents in files.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    helm = shutil.which("helm", path=os.pathsep.join([str(ROOT / ".tools/bin"), *os.get_exec_path()]))
    if not helm:
        sys.exit("helm is not installed; run `make tools`")
    wanted = {path: text for part in NAMESPACES for path, text in render(helm, part).items()}
    found = {path: path.read_text() for path in MANIFESTS.glob("*/*.yaml") if path.name != "kustomization.yaml"}
    stale = sorted(path for path in wanted.keys() | found.keys() if wanted.get(path) != found.get(path))
    if check and stale:
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
        sys.exit(f"these differ from the charts; run `make manifests`: {names}")
    for path in stale:
        if path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()


if __name__ == "__main__":
    main()
