"""What an upload takes, checked against Git itself, and how submissions come to name it."""

import json
import os
import random
import shutil
import stat
import subprocess

import pytest

import berth
from berth import _requests
from berth._files.uploading import survey, upload
from berth.cli.files.transfers import tell_of_absent_files
from berth_core.jobspec.files import FileSettings, files_of
from berth_core.model import Ability
from berth_runtime.state_dir import StateDir
from berth_submit.intake.submit import _digest
from berth_submit.intake.validation import Intake
from tests.support.file_service import FileService, write_files

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

NAMES = ["a", "b", "ab", "a.log", "b.py", "à", "x y", ".env", "#c", "!d", "e ", "[a]", "7"]
PIECES = [*NAMES, "*", "*", "**", "**", "*.log", "a*", "?", "??", "[ab]", "[!a]", "[a-c]*", "[[:digit:]]"]
PIECES += ["\\#c", "\\!d", "e\\ ", "\\[a]", "\\"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return tmp_path / "home"


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True).stdout


def taken(folder):
    entries = survey(FileService(), str(folder)).found.entries
    return {os.fsdecode(entry.path) for entry in entries if not stat.S_ISDIR(entry.mode)}


def random_rules(dice):
    def rule():
        path = "/".join(dice.choices(PIECES, k=dice.choice([1, 1, 1, 2, 2, 3])))
        return dice.choice(["", "", "!"]) + dice.choice(["", "", "/"]) + path + dice.choice(["", "", "", "/", "  "])

    return dice.choice(["", "\ufeff"]) + dice.choice(["\n", "\r\n"]).join(rule() for _ in range(dice.randrange(6)))


@needs_git
@pytest.mark.parametrize("seed", range(4))
def test_an_upload_takes_the_files_that_git_lists(tmp_path, home, seed):
    dice, top, folders, files = random.Random(seed), tmp_path / "repository", [""], {}
    for folder in folders:
        for name in dice.sample(NAMES, 6):
            if folder.count("/") < 3 and dice.random() < 0.4:
                folders.append(f"{folder}{name}/")
            else:
                files[folder + name] = ""
    write_files(top, files | {f"{folder}.gitignore": "" for folder in folders})
    git(top, "init")
    git(top, "--literal-pathspecs", "add", "--", *dice.sample(sorted(files), 2))
    if seed % 2:
        write_files(home, {".gitconfig": "[core]\nexcludesFile = ~/mine"})
    compared = 0
    for _ in range(int(os.environ.get("TEST_ROUNDS", 15))):
        rules = {f"{folder}.gitignore": random_rules(dice) if dice.random() < 0.5 else "" for folder in folders}
        rules |= {".git/info/exclude": random_rules(dice), "../home/mine": random_rules(dice)}
        write_files(top, rules | {"../home/.config/git/ignore": random_rules(dice)})
        inner = dice.choice(folders)
        is_ignored = subprocess.run(
            ["git", "check-ignore", "--no-index", "--", f"./{inner[:-1]}"], cwd=top, capture_output=True
        )
        for folder in {top, top / inner} if is_ignored.returncode else {top}:
            listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
            if expected := set(os.fsdecode(listed).split("\0")) - {""}:
                assert taken(folder) == expected, {name: text for name, text in rules.items() if text}
                compared += 1
    assert compared > 10


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_ignore_files_apply_outside_a_repository_however_they_were_saved(tmp_path, encoding, line_end):
    rules = {".gitignore": ["*.log", "données/"], ".berthignore": [".*ignore", "!kept.log"]}
    write_files(tmp_path, {name: line_end.join([*lines, ""]).encode(encoding) for name, lines in rules.items()})
    write_files(tmp_path, dict.fromkeys(["a.log", "kept.log", "données/x", "main.py"], ""))
    assert taken(tmp_path) == {"kept.log", "main.py"}


@pytest.mark.parametrize(
    ("rules", "brought_back"),
    [
        ("!data/", {"data/a.csv", "data/deep/b.csv", "data/deep/c"}),
        ("!data/a.csv", {"data/a.csv"}),
        ("!data/**/*.csv", {"data/a.csv", "data/deep/b.csv"}),
        ("!/*/deep/c", {"data/deep/c"}),
        ("!*.csv", {"src/d.csv"}),
        ("!src/", set()),
        ("!.git\n!.git/**", set()),
    ],
)
def test_berthignore_brings_back_what_git_ignores(tmp_path, rules, brought_back):
    write_files(tmp_path, dict.fromkeys(["data/a.csv", "data/deep/b.csv", "data/deep/c", "src/d.csv", ".git/x"], ""))
    write_files(tmp_path, {".gitignore": "data/\n*.csv", ".berthignore": rules})
    assert taken(tmp_path) == {".gitignore", ".berthignore", *brought_back}


@pytest.mark.parametrize(
    ("rule", "start"), [("*a" * 20 + "*b", "a" * 100), ("*" * 40 + "b", "a" * 100), ("**/a/" * 20 + "b", "a/" * 60)]
)
def test_a_rule_with_many_stars_does_not_hang(tmp_path, rule, start):
    write_files(tmp_path, {".gitignore": rule, f"{start}b": "", f"{start}c": ""})
    assert taken(tmp_path) == {".gitignore", f"{start}c"}


@needs_git
def test_a_repository_within_the_folder_has_its_own_rules(tmp_path):
    write_files(tmp_path, {".gitignore": "*.c", "a.c": "", "vendor/b.c": "", "vendor/b.o": ""})
    git(tmp_path / "vendor", "init")
    write_files(tmp_path, {"vendor/.git/info/exclude": "*.o"})
    assert taken(tmp_path) == {".gitignore", "vendor/b.c"}


def test_the_rules_apply_without_the_git_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    files = {".git/info/exclude": "a", ".gitignore": "b", "../home/.config/git/ignore": "c"}
    write_files(tmp_path / "top", files | {f"inner/{name}": "" for name in "abcd"})
    assert taken(tmp_path / "top/inner") == {"d"}


@pytest.mark.parametrize(
    ("limit", "largest"), [({"max_bytes": 5000}, r'"big/" \(8 KiB\)'), ({"max_entries": 9}, r'"many/" \(\d+ files\)')]
)
def test_a_folder_past_a_limit_is_refused_before_any_is_sent(tmp_path, limit, largest):
    write_files(tmp_path, {"big/x": bytes(8192), **{f"many/{number}": "x" for number in range(20)}})
    store = FileService(**limit)
    with pytest.raises(berth.InvalidRequestError, match=rf"up to there: {largest}.* \.berthignore"):
        upload(store, str(tmp_path), None)
    assert not store.chunks


@pytest.mark.parametrize(("name", "problem"), [("none", "no such folder"), ("a/x", "is a file"), ("a", "is ignored")])
def test_what_cannot_be_uploaded_is_named(tmp_path, name, problem):
    write_files(tmp_path, {"a/x": "", "a/.gitignore": "*"})
    with pytest.raises(berth.InvalidRequestError, match=problem):
        upload(FileService(), str(tmp_path / name), None)


@pytest.mark.parametrize("folder", ["~", "~/.."])
def test_the_home_folder_is_uploaded_only_with_rules_of_its_own(home, folder):
    write_files(home, {".ssh/key": "", "main.py": ""})
    with pytest.raises(berth.InvalidRequestError, match="whole home folder"):
        taken(folder)
    write_files(home / folder.replace("~", "."), {".berthignore": ".*"})
    assert [os.path.basename(path) for path in taken(folder)] == ["main.py"]


def test_a_state_folder_and_sign_ins_with_their_tokens_always_stay_behind(tmp_path):
    write_files(tmp_path, {".berthignore": "!*", "words/token": "", ".config/berth/sign-ins/mesh.json": ""})
    StateDir(tmp_path / "deep/state").prepare()
    assert taken(tmp_path) == {".berthignore", "words/token"}
    with pytest.raises(berth.InvalidRequestError, match="state folder"):
        taken(tmp_path / "deep/state")


def test_a_file_that_the_command_names_and_the_job_will_lack_is_pointed_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_files(tmp_path / "top", {".gitignore": "*.csv", "src/fit.py": "", "a.csv": ""}))
    os.symlink("src", "linked")
    job = berth.JobSpec(["sh", "./src/fit.py", "linked/fit.py", "a.csv", "/bin/sh", "src", "x" * 5000])
    tell_of_absent_files(job, survey(FileService(), "."))
    assert 'will not find "a.csv": it starts in its copy of "."' in capsys.readouterr().err
    tell_of_absent_files(berth.JobSpec(["sh", "src/fit.py"]), None)
    assert 'will not find "src/fit.py": it starts in an empty folder' in capsys.readouterr().err


def test_a_second_upload_sends_only_what_changed(tmp_path):
    store = FileService()
    write_files(tmp_path, {"weights": random.Random(0).randbytes(5 * 2**20), "main.py": "1"})
    first, before = upload(store, str(tmp_path), None), set(store.chunks)
    store.calls.clear()
    assert upload(store, str(tmp_path), None) == first
    assert "WriteChunk" not in store.calls
    write_files(tmp_path, {"main.py": "22"})
    assert upload(store, str(tmp_path), None) != first
    assert sum(len(data) for digest, data in store.chunks.items() if digest not in before) < 1000


def filled(make, sources, digest="a" * 64):
    """Return a request, and the folders that it had uploaded."""
    uploads, folders = _requests.Uploads(), []
    request = make(sources, "id", uploads)
    uploads.fill(lambda folder: folders.append(os.path.realpath(folder)) or digest)
    return request, folders


def test_many_specs_upload_their_folder_once(tmp_path):
    jobs = [berth.JobSpec(["x"], upload=each) for each in (tmp_path, None, f"{tmp_path}/.", str(tmp_path))]
    request, folders = filled(_requests.submit_jobs, jobs)
    assert folders == [str(tmp_path)]
    assert [job.template.upload for job in request.jobs] == ["a" * 64, "", "a" * 64, "a" * 64]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_job_file_names_a_folder_beside_itself_and_the_server_puts_in_the_digest(tmp_path, encoding):
    spec = {"containers": [{"name": "main", "command": ["true"]}]}

    def metadata(folder, **more):
        return {"name": "x", "annotations": {"berth/upload": folder, "berth/keep": "a\r\nb\r\n", **more}}

    gang = {"berth/gang": "g", "berth/gang-size": "1"}
    items = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata("..")},
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata("../jobs/..", **gang)},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata("é"), "spec": {"template": {"spec": spec}}},
        {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"metadata": metadata("."), "spec": spec}}},
    ]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": [{"spec": spec} | each for each in items]})
    write_files(tmp_path, {"jobs/all.json": text.replace("/", "\\/").encode(encoding)})
    request, folders = filled(_requests.submit_files, [tmp_path / "jobs/all.json"])
    assert folders == [str(tmp_path / each) for each in ("", "jobs/é", "jobs")]
    accepted = Intake(["default"], "default").read(request, frozenset(Ability))
    assert [files_of(template.pod) for template in accepted.templates] == [FileSettings("a" * 64, ("a", "b"))] * 4
    again, other = (filled(_requests.submit_files, [tmp_path / "jobs/all.json"], c * 64)[0] for c in "ab")
    assert _digest(request) == _digest(again) != _digest(other)


@pytest.mark.parametrize("content", ["# berth/upload: .\nkind: Pod", "berth/upload: [", "env: {berth/upload: .}"])
def test_a_file_that_only_mentions_the_annotation_uploads_nothing(content):
    assert filled(_requests.submit_files, [berth.Manifest(content)])[1] == []
