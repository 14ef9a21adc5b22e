"""`buf breaking` compares the protos with those of every release."""

import shutil

import pytest

from tests.compatibility.builds import RELEASES, ROOT
from tests.support.programs import run, skip_without


@pytest.fixture
def checkout(tmp_path):
    """A copy of the protos and the tools, with the project's history."""
    skip_without("buf", "git")
    run("git", "clone", "--quiet", "--shared", "--no-checkout", ROOT, tmp_path)
    for part in ("protos", "tools"):
        shutil.copytree(ROOT / part, tmp_path / part)
    return tmp_path


def check(checkout, status=0):
    return run(checkout / "tools/check_breaking.sh", status=status)


def replace_in_jobs(checkout, old, new):
    proto = checkout / "protos/berth/v1/job.proto"
    assert old in proto.read_text()
    proto.write_text(proto.read_text().replace(old, new))


def test_the_protos_break_no_release(checkout):
    assert check(checkout).stdout.splitlines() == [f"buf breaking: comparing with {commit}." for commit in RELEASES]


def test_a_new_field_is_no_break(checkout):
    replace_in_jobs(checkout, "message JobSpec {", "message JobSpec {\n  string added = 999;")
    check(checkout)


@pytest.mark.parametrize(("field", "report"), [("", "was deleted"), ("int32 image = 2;", "changed type")])
def test_a_removed_or_retyped_field_is_reported(checkout, field, report):
    replace_in_jobs(checkout, "string image = 2;", field)
    assert f'"image" on message "JobTemplate" {report}' in check(checkout, status=100).stdout


def test_a_release_that_the_checkout_lacks_is_a_failure_with_a_remedy(checkout):
    with open(checkout / "tools/releases.txt", "a") as releases:
        releases.write("1" * 40 + "\n")
    for tool in ("check_breaking.sh", "install_releases.sh"):
        refusal = run(checkout / "tools" / tool, status=1).stderr
        assert f"lacks the released commit {'1' * 40}" in refusal
        assert "git fetch --unshallow" in refusal


def test_an_empty_list_of_releases_is_a_failure(checkout):
    (checkout / "tools/releases.txt").write_text("# None.\n")
    assert "names no commit" in check(checkout, status=1).stderr
