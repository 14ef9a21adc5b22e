import pytest

from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_console.pages.submitting.form import Form
from berth_core.errors import InputError
from berth_core.model import Ability
from berth_submit.intake.validation import Intake


@pytest.mark.parametrize("name", ["", 'a: "b", c'])
@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("command", ""),
        ("command", "echo 'open"),
        ("command", "make && make test"),
        ("command", "one\ntwo"),
        ("name", "x" * 300),
        ("cpu", "many"),
        ("memory", "4 gigs"),
        ("gpus", "1.5"),
        ("gpus", "some"),
        ("pool", "nowhere"),
        ("time_limit", "soon"),
        ("time_limit", "9999999999d"),
        ("priority", "99999999"),
        ("retries", "-1"),
        ("retries", "99999"),
        ("env", "A=1\nA=2"),
        ("env", "=1"),
        ("labels", "a b=c"),
        ("limits", "memory=x"),
        ("requests", "cpu=1"),
        ("node_selector", "a in ("),
        ("cluster_selector", "a in ("),
        ("tolerations", "a:Never"),
        ("keep", "/etc"),
        ("upload", "x"),
        ("plan", "none"),
        ("count", "0"),
        ("grid", "rate"),
        ("after", "nobody"),
        ("inputs", "a/b=1"),
    ],
)
def test_an_error_stands_beside_its_field(name, field, text):
    form = Form({"command": "true", "name": name, field: text})
    job = form.job()
    if not form.errors:
        with pytest.raises(InputError) as refusal:
            Intake(["default"], "default").read(SubmitJobsRequest(jobs=[job]), frozenset(Ability))
        form.note_refusal(str(refusal.value))
    assert list(form.errors) == [field], form.errors


def test_a_command_is_split_as_a_shell_would():
    form = Form({"command": "python -c 'a; b' \\\n  \"$c\" \\; #d\n"})
    assert (form.job().template.command, form.errors) == (["python", "-c", "a; b", "$c", ";", "#d"], {})


@pytest.mark.parametrize(
    ("typed", "field", "remedy"),
    [({"command": "SEED=1 python a.py"}, "command", "Run it in a shell"), ({"gang": "on"}, "count", "how many")],
)
def test_a_variable_before_the_command_and_a_gang_without_a_size_are_explained(typed, field, remedy):
    form = Form({"command": "python a.py seed=1"} | typed)
    form.job()
    assert list(form.errors) == [field]
    assert remedy in form.errors[field]
