import pytest

from berth_connectors.kubernetes.runs import log_files
from berth_connectors.kubernetes.runs.log_files import LogFiles

LINES = [(f"t{number}", f"{number}\n".encode()) for number in range(1, 7)]


@pytest.fixture
def files(tmp_path):
    files = LogFiles(tmp_path, 100)
    files.load()
    return files


def test_overlapping_readings_add_each_line_once_also_after_a_restart(files, tmp_path):
    files.append("run", "main", "t1", 0, LINES[:3])
    files.append("run", "main", "t1", 0, LINES[:2])
    LogFiles(tmp_path, 100).append("run", "main", "t1", 2, LINES[2:4])
    assert (files.read("run", 0), files.read("run", 6), files.read("run", 2**63)) == (b"1\n2\n3\n4\n", b"4\n", b"")


def test_a_rotated_file_is_taken_up_after_the_last_saved_line(files):
    files.append("run", "main", "t1", 0, LINES[:4])
    files.append("run", "main", "t3", 0, LINES[2:])
    assert files.read("run", 0) == b"1\n2\n3\n4\n5\n6\n"


def test_the_oldest_logs_make_way(files, monkeypatch):
    monkeypatch.setattr(log_files, "KEPT_LOGS", 2)
    for uid in "abc":
        files.append(uid, "main", "t1", 0, LINES[:1])
        files.retire(uid)
    assert [files.read(uid, 0) for uid in "abc"] == [b"", b"1\n", b"1\n"]
