"""`berth.Executor` on a real worker."""

import concurrent.futures
import functools
import itertools
import linecache
import os
import signal
import subprocess
import sys
import threading
import time

import cloudpickle
import numpy as np
import pytest

from berth import Executor, ExecutorError, InvalidRequestError, JobSpec
from tests.support.mesh import Mesh, wait_until
from tests.support.workers import Worker, hosts_cluster

SMALL = JobSpec(requests={"cpu": "10m"})
ALONE = JobSpec(requests={"cpu": "2"})


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    config = {"clusters": [hosts_cluster()], "store": {"maxArchiveSize": "4Mi"}}
    with Mesh(tmp_path_factory.mktemp("mesh"), config) as mesh:
        Worker(mesh, "w1").joined()
        yield mesh


@pytest.fixture
def client(mesh):
    return mesh.client()


@pytest.fixture
def gate(tmp_path):
    """A function that waits until `gate.open()`."""
    path = str(tmp_path / "open")

    def wait(value=None):
        while not os.path.exists(path):
            time.sleep(0.02)
        return value

    wait.open = (tmp_path / "open").touch
    return wait


def failure(future):
    error = future.exception(60)
    assert isinstance(error, ExecutorError), error
    assert error.job_id == future.job_id
    assert f"job {future.job_id}" in str(error)
    return error


def last_sweep(client):
    return [*client.list(groups=True)][-1]


def test_map_is_one_sweep_and_an_array_that_all_calls_take_travels_once(client):
    data = np.arange(2**17, dtype=float)  # Nine copies would pass the store's limit.

    def scale(array, factor):
        array[0] = 1
        return array[:3] * factor

    with Executor(SMALL, client=client, parallelism=2) as executor:
        assert list(executor.map(scale, [])) == []
        values = list(executor.map(scale, (data.copy() for _ in itertools.count()), range(9), chunksize=4))

    assert np.array_equal(values, [[each, each, 2 * each] for each in range(9)])
    sweep = client.wait(last_sweep(client).id)
    assert (sweep.name, sweep.state, sweep.group.size, sweep.group.parallelism) == ("scale", "succeeded", 3, 2)


def test_a_call_that_raises_fails_its_job_and_the_rest_of_the_sweep_is_cancelled(client, gate, monkeypatch):
    cell = "lambda by: gate() if by is None else 6 / by"
    monkeypatch.setitem(linecache.cache, "cell-1", (len(cell), None, [cell], "cell-1"))  # As a notebook keeps it.
    divide = eval(compile(cell, "cell-1", "eval"), {"gate": gate})

    with Executor(SMALL, client=client) as executor:
        values = executor.map(divide, [3, 0, None])
        assert next(values) == 2
        with pytest.raises(ZeroDivisionError) as caught:
            next(values)

    members = client.wait_many([each.id for each in client.list(group=last_sweep(client).id)])
    assert [each.state for each in members] == ["succeeded", "failed", "cancelled"]
    assert f"in job {members[1].id}" in str(caught.value.__cause__)
    assert f'File "cell-1", line 1, in <lambda>\n    {cell}' in str(caught.value.__cause__)


def test_a_map_that_times_out_is_cancelled(client, gate):
    with Executor(ALONE, client=client) as executor, pytest.raises(TimeoutError):
        list(executor.map(gate, range(3), timeout=0))

    assert client.wait(last_sweep(client).id).state == "cancelled"


def test_futures_are_cancelled_until_they_run_and_outlive_a_restart_of_submit(mesh, client, gate):
    executor = Executor(ALONE, client=client)
    first = executor.submit(gate, value="done")
    wait_until(first.running)
    second, third = executor.submit(gate), executor.submit(gate)

    assert (first.cancel(), second.cancel()) == (False, True)
    assert concurrent.futures.wait([first, second], return_when="FIRST_COMPLETED").done == {second}
    executor.shutdown(wait=False, cancel_futures=True)
    assert third.cancelled()
    assert [job.state for job in client.wait_many([second.job_id, third.job_id])] == ["cancelled"] * 2
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(gate)

    mesh.kill("submit")
    gate.open()
    assert [each.result() for each in concurrent.futures.as_completed([first], 90)] == ["done"]
    executor.shutdown()
    wait_until(lambda: not [each for each in threading.enumerate() if each.name.startswith("berth-")])


def test_ctrl_c_within_the_block_cancels_what_runs(client, gate):
    executor = Executor(SMALL, client=client)
    future = executor.submit(gate)
    wait_until(future.running)

    with pytest.raises(KeyboardInterrupt), executor:
        signal.raise_signal(signal.SIGINT)

    assert isinstance(future.exception(0), concurrent.futures.CancelledError)
    assert client.wait(future.job_id).state == "cancelled"


def test_ctrl_c_that_hides_the_answer_to_a_submit_leaves_no_job_running(client, gate, monkeypatch):
    submit, stored = type(client).submit, []

    def interrupted(*args, **kwargs):
        stored.append(submit(*args, **kwargs))
        raise KeyboardInterrupt

    monkeypatch.setattr(type(client), "submit", interrupted)
    with pytest.raises(KeyboardInterrupt), Executor(SMALL, client=client) as executor:
        executor.submit(gate)

    assert client.wait(stored[0]).state == "cancelled"
    assert [*client.list()][-1].id == stored[0]


SCRIPT = """
import dataclasses, time
import berth, mine

UNIT = "m"

@dataclasses.dataclass
class Length:
    size: int
    def show(self):
        return f"{self.size} {UNIT}"

class TooLong(Exception):
    pass

def grow(length):
    if length.size > 5:
        raise TooLong(length.show())
    return Length(mine.double(length.size))

executor = berth.Executor(berth.JobSpec(upload=".", requests={"cpu": "10m"}))
values = executor.map(grow, [Length(2), Length(6)])
grown = next(values)
UNIT = "km"
print(grown == Length(4), grown.show())
try:
    next(values)
except TooLong as error:
    print(error)
print(executor.submit(time.sleep, 600).job_id)
"""


def test_a_script_uses_its_own_classes_and_modules_and_leaves_no_job_behind(mesh, client, tmp_path):
    (tmp_path / "mine.py").write_text("def double(x): return 2 * x")

    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=mesh.env, capture_output=True, text=True, timeout=120
    )

    assert (done.returncode, done.stderr) == (0, "")
    *printed, left = done.stdout.splitlines()
    assert printed == ["True 4 km", "6 m"]
    assert client.wait(left).state == "cancelled"


def test_what_cannot_be_pickled_or_is_no_setting_of_an_executor_is_refused_at_once(client):
    lock, before = threading.Lock(), [job.id for job in client.list()]
    with Executor(SMALL, client=client) as executor:
        with pytest.raises(InvalidRequestError, match=r"the function, .* cannot be pickled: .*lock"):
            executor.submit(lambda: lock)
        with pytest.raises(InvalidRequestError, match=r"an argument cannot be pickled: .*lock"):
            executor.map(str, [1, lock])
        with pytest.raises(InvalidRequestError, match="which is the limit"):
            executor.submit(len, bytes(5 * 2**20))
    with pytest.raises(InvalidRequestError, match="working_dir"):
        Executor(JobSpec(working_dir="/"))
    with pytest.raises(TypeError, match="a JobSpec"):
        Executor(4)
    assert [job.id for job in client.list()] == before


def test_each_way_to_give_no_value_has_its_own_error(client, gate):
    class NeedsTwoError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def throw(make):
        raise make()

    def die():
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)

    cases = [
        (lambda: threading.Lock(), "UNPICKLABLE", "result cannot be pickled"),
        (functools.partial(throw, lambda: KeyError(threading.Lock())), "UNPICKLABLE", "raised KeyError"),
        (functools.partial(throw, lambda: NeedsTwoError(1, 2)), "UNPICKLABLE", "NeedsTwoError: 1 and 2"),
        (wait_until, "MISSING_MODULE", 'no module "tests"'),
        (die, "NO_RESULT", "last words"),
        (lambda: os._exit(0), "NO_RESULT", "status 0"),
        (lambda: bytes(5 * 2**20), "RESULTS_NOT_STORED", "limit"),
        (gate, "CANCELLED", "was cancelled by"),
    ]
    limited = Executor(JobSpec(requests={"cpu": "10m"}, time_limit_seconds=1), client=client)
    with Executor(SMALL, client=client) as executor, limited:
        late = limited.submit(gate)
        futures = [executor.submit(function) for function, _, _ in cases]
        client.cancel(futures[-1].job_id)

    for future, (_, reason, words) in zip(futures, cases, strict=True):
        assert (failure(future).reason, words in str(failure(future))) == (reason, True), failure(future)
    assert failure(late).reason == "TIME_LIMIT"


def test_a_node_needs_only_python_and_another_version_is_refused_before_anything_is_unpickled(client, tmp_path):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    other = tmp_path / "other.py"
    other.write_text(
        "import runpy, sys; sys.version_info = (3, 7, 0); del sys.argv[:2]\n"
        "runpy.run_path(sys.argv[0], None, '__main__')"
    )
    with Executor(JobSpec([sys.executable, other]), client=client) as executor:
        error = failure(executor.submit(str, Trace()))
    assert error.reason == "PYTHON_MISMATCH"
    assert f"is cpython-3.7, and the caller's is cpython-3.{sys.version_info.minor}" in str(error)
    assert not (tmp_path / "unpickled").exists()

    with Executor(JobSpec([sys.executable, "-I", "-S"]), client=client) as executor:  # No installed library.
        used = executor.submit(lambda _: cloudpickle.__file__, Trace()).result()
    assert ".berth-calls" in used
    assert (tmp_path / "unpickled").exists()
