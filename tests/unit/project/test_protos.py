"""The protos as the users of other languages, and the checks of CI, meet them."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.programs import run, skip_without

ROOT = Path(__file__).resolve().parents[3]
PROTOS = sorted((ROOT / "protos").rglob("*.proto"))


@pytest.fixture
def clone(tmp_path):
    for part in ("protos", "tools", "libs/berth_api"):
        shutil.copytree(ROOT / part, tmp_path / part)
    (tmp_path / "docs/reference").mkdir(parents=True)
    shutil.copy(ROOT / "docs/reference/api-reference.md", tmp_path / "docs/reference")
    return tmp_path


def class_name(proto):
    return proto.stem.title().replace("_", "")


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def assert_java_and_csharp(folder):
    for proto in PROTOS:
        assert "package berth.v1;" in (folder / f"java/berth/v1/{class_name(proto)}Proto.java").read_text()
        assert "namespace Berth.V1" in (folder / f"csharp/{class_name(proto)}.cs").read_text()
    assert (folder / "java/berth/v1/JobSpec.java").exists()


@pytest.mark.parametrize("proto", PROTOS, ids=lambda proto: proto.name)
def test_each_file_has_the_package_options(proto):
    assert dict(re.findall(r'^option (\w+) = "?(.*?)"?;$', proto.read_text(), re.MULTILINE)) == {
        "csharp_namespace": "Berth.V1",
        "go_package": "berth/v1;berthv1",
        "java_multiple_files": "true",
        "java_outer_classname": f"{class_name(proto)}Proto",
        "java_package": "berth.v1",
    }


def test_buf_generates_java_and_csharp(clone):
    skip_without("buf", "protoc")
    run("buf", "generate", cwd=clone / "protos")
    assert_java_and_csharp(clone / "gen")


def test_the_manuals_protoc_command_generates_go_java_and_csharp(clone):
    skip_without("protoc", "protoc-gen-go")
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/guide/api.md").read_text(), re.MULTILINE | re.DOTALL)
    (commands,) = [block for block in blocks if "\nprotoc " in block]
    run("bash", "-ec", commands, cwd=clone)
    assert_java_and_csharp(clone / "gen")
    for proto in PROTOS:
        assert "package berthv1\n" in (clone / f"gen/go/berth/v1/{proto.stem}.pb.go").read_text()


def test_the_reference_has_the_public_services_and_no_dead_link():
    page = (ROOT / "docs/reference/api-reference.md").read_text()
    headings = re.findall(r"^### (.*)", page, re.MULTILINE)
    public = (
        "Submit",
        "Accounting",
        "Admin",
        "Audit",
        "Autoscaling",
        "Exec",
        "File",
        "Host",
        "HostStore",
        "Moves",
        "Offer",
        "Sharing",
        "SignIn",
        "Status",
        "Token",
    )
    assert [name for name in headings if name.endswith("Service")] == [f"{name}Service" for name in public]
    assert sorted(name.replace(".", "").lower() for name in headings) == sorted(set(re.findall(r"\]\(#(\w+)\)", page)))
    assert "| `env` | map of string to string | Environment variables. |" in page
    assert "|  |" not in page


def test_stale_stubs_and_a_stale_reference_fail_the_check_until_they_are_generated(clone):
    generate = (sys.executable, clone / "tools/generate_stubs.py")
    edit(clone / "protos/berth/v1/job.proto", "// Environment variables.", "// Either a|b or <c>.")
    refusal = run(*generate, "--check", status=1).stderr
    assert "docs/reference/api-reference.md" in refusal
    assert "libs/berth_api/v1/job_pb2.pyi" in refusal
    run(*generate)
    run(*generate, "--check")
    assert r"| Either a\|b or \<c\>. |" in (clone / "docs/reference/api-reference.md").read_text()
