"""Prints the seconds that HyperQueue takes for commands, which come as JSON on standard input.

Its server has no setting for where it listens, so `commands` runs this in network and host-name namespaces of its own.
"""

import fcntl
import json
import socket
import struct
import sys
import time

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def main(slots: int) -> None:
    socket.sethostname("localhost")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with LocalCluster(worker_config=WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        for commands in ([["true"]], json.load(sys.stdin)):  # The first waits for the worker.
            started_at, job = time.perf_counter(), Job()
            for command in commands:
                job.program(command)
            client.wait_for_jobs([client.submit(job)])
        print(time.perf_counter() - started_at)


if __name__ == "__main__":
    main(int(sys.argv[1]))
