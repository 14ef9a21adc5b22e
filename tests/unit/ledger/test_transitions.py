import ast
import re
from pathlib import Path

import pytest

from berth_core.lifecycle.job import FINISHED, Transition
from berth_core.model import JobState
from berth_ledger.events import event_log
from berth_ledger.jobs import transitions

ROOT = Path(__file__).resolve().parents[3]


def test_a_transition_changes_only_the_jobs_whose_state_allows_it_and_emits_one_event(books):
    ids = dict(zip(JobState, books.submit(len(JobState)), strict=True))

    def one_job_in_each_state(transaction):
        for state, job_id in ids.items():
            sql = "UPDATE jobs SET state = ?, finished_at = ?, message = NULL WHERE id = ?"
            transaction.execute(sql, int(state), 1.0 if state in FINISHED else None, job_id)

    for transition in Transition:
        books.write(one_job_in_each_state)
        cursor = books.read(event_log.latest)
        books.write(lambda t, transition=transition: transitions.apply(t, transition, [*ids.values()], message="new"))

        for state, job_id in ids.items():
            row = books.job(job_id).row
            expected = (transition.target, "new") if state in transition.sources else (state, None)
            assert (row.state, row.message) == expected, (transition, state)
            assert (row.finished_at is not None) == (row.state in FINISHED), (transition, state)
        (event,) = books.read(event_log.after, cursor, 10)
        assert (event.kind, set(event.job_ids)) == (transition.target, {ids[state] for state in transition.sources})


def can_set_a_state(source):
    """Whether some SQL sets `jobs.state`: by name, or through a part of the statement that is put in from elsewhere."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.JoinedStr | ast.Constant):
            text = ast.unparse(node)
            update = re.search(r"UPDATE jobs SET(.*?)(WHERE|$)", text, re.DOTALL)
            insert = re.search(r"INSERT INTO jobs \(([^)]*)", text)
            if any(found and re.search(r"\bstate\b|^\s*\{", found[1]) for found in (update, insert)):
                return True
    return False


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        pytest.param('"UPDATE jobs SET message = ?, state = 5 WHERE id = ?"', True, id="by name"),
        pytest.param('f"UPDATE jobs SET {anything} WHERE id = ?"', True, id="from elsewhere"),
        pytest.param('"UPDATE jobs SET message = ? WHERE state = 1"', False, id="only reads it"),
    ],
)
def test_the_search_for_writers_of_states_finds_them(source, expected):
    assert can_set_a_state(source) is expected


def test_one_module_writes_the_state_of_jobs():
    modules = [*ROOT.glob("libs/**/*.py"), *ROOT.glob("services/**/*.py")]
    texts = {module: module.read_text() for module in modules}
    assert [module.name for module, text in texts.items() if " jobs " in text and can_set_a_state(text)] == [
        "transitions.py"
    ]


def test_the_manual_lists_exactly_the_transitions():
    page = (ROOT / "docs/design/job-states.md").read_text()
    listed = re.findall(r"^\| `([A-Z_]+)` \| ([^|]+) \| (\w+) \|", page, re.MULTILINE)
    assert listed == [
        (each.name, ", ".join(state.name.lower() for state in each.sources), each.target.name.lower())
        for each in Transition
    ]
