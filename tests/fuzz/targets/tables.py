"""Lists of nodes and of jobs, and workload logs."""

import gzip

from berth.replay.job_list import read_jobs
from berth.replay.timed.job_table import read_job_table
from berth.replay.timed.swf import read_swf
from berth_core.syntax.node_files import read_nodes
from berth_core.syntax.quantities import MAX_AMOUNT
from tests.fuzz.target import each_of, examples, target

_CSV = "libs/berth_core/syntax/csv_tables.py"
_NODES = "libs/berth_core/syntax/node_files.py"
_LOG = b"; Version: 2.2\n1 0 5 100 4 -1 -1 4 200 -1 1 7 1 1 1 1 -1 -1\n2 9.5 0 3 1 -1 -1 -1 -1 -1 0 -1 1 1 1 1 -1 -1\n"


def _nodes(data):
    for node in read_nodes(data, "nodes"):
        assert all(0 <= amount <= MAX_AMOUNT for amount in dict(node.capacity).values())


@target(
    [
        *examples("nodes.csv"),
        'name,cpu,memory,labels,taints\na,4,16Gi,"zone=a,disk=ssd",spot=yes:NoSchedule\n',
        "sep=;\r\nname;cpu_milli;memory_mib\r\na;4000;1024\r\n",
        "name\tcpu\tmemory\na\t0.5\t1G\n".encode("utf-16"),
    ],
    _CSV,
    _NODES,
)
def node_tables(data):
    _nodes(data)


@target(
    [
        "- {name: a, count: 2, capacity: {cpu: 4, memory: 8Gi}, labels: {zone: a}, taints: ['a=b:NoSchedule']}",
        "- {name: 7, capacity: {cpu: 1, memory: 1G, gpu: 2}, cordoned: true, taints: [{key: a, effect: NoExecute}]}",
    ],
    _NODES,
    is_document=True,
)
def node_documents(data):
    _nodes(data)


@target(
    [
        *examples("jobs.csv", "shares.csv", "history.csv"),
        "name,cpu_milli,memory_mib,creation_time,scheduled_time,deletion_time,priority\na,1000,1,0,5,60,3\n",
    ],
    _CSV,
    "libs/berth/replay/**/job_*.py",
)
def job_tables(data):
    each_of(
        data,
        lambda data: read_jobs(data, "jobs.csv", shared_gpus=len(data) % 2 == 0),
        lambda data: read_job_table(data, "jobs.csv", shared_gpus=len(data) % 2 == 0),
    )


@target([_LOG, b"; caf\xe9\n" + _LOG, gzip.compress(_LOG, mtime=0)], "libs/berth/replay/timed/swf.py")
def workload_logs(data):
    history = read_swf(data, "log.swf.gz" if data.startswith(b"\x1f") else "log.swf", gangs=len(data) % 2 == 0)
    assert all(job.arrival >= 0 and job.run_time > 0 and job.members > 0 for job in history.jobs)
