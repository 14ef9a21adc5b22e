"""Run by `berth up` with the state folder, the lock's descriptor and, if detached, a pipe to write to when ready."""

import sys
from pathlib import Path

from berth.supervisor import lock
from berth.supervisor.files import MeshDir
from berth.supervisor.loop import Supervisor

if __name__ == "__main__":
    folder, held_lock, *ready_pipe = sys.argv[1:]
    lock.sign(int(held_lock))
    sys.exit(Supervisor(MeshDir(Path(folder)), int(ready_pipe[0]) if ready_pipe else None).run())
