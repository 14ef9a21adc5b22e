"""What `berth run` says of estimated starts while its job waits."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from berth.cli.jobs.run_notices import RunNotices


def test_an_estimate_is_repeated_only_when_it_changes_notably(capsys):
    notices, now = RunNotices(None, "1"), datetime.now(UTC)
    for number, minutes in enumerate([600, 590, 520, 400, None, 400, None, 400, 10, 9.5, 5, -9, -5, 0]):
        start = None if minutes is None else now + timedelta(minutes=minutes)
        note = f"#{number}" if start else "#none"
        notices._tell_estimate(SimpleNamespace(estimated_start_time=start, estimate_note=note))
    told = capsys.readouterr().err.splitlines()
    assert [line.partition("#")[2] for line in told] == ["0", "3", "none", "5", "8", "10", "11"]
    assert "(in 10h 0m)" in told[0]
    assert "(now)" in told[-1]
