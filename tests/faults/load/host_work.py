"""The real jobs that a chaos run gives its workers. Each run writes its own start and end into a journal."""

from berth_api.v1 import job_pb2
from tests.faults.load.workload import Order

CLUSTER = POOL = "hosts"
USER = "ops"
WORKERS = ("worker-0", "worker-1")
CAPACITY = {"cpu": 4000}
_ENDLESS_SECONDS = 900  # So that a run which is broken off leaves nothing behind for good.

# LOGNAME is the worker's name. Only builtins write, since a stop signals every process of the job.
_PREAMBLE = r"""
note() {
  printf '{"event":"%s","reason":"%s","uid":"%s","job":%s,"node":"%s","requests":{"cpu":1000},"time":%s%s}\n' \
    "$1" "$2" "$BERTH_RUN_ID" "$BERTH_JOB_ID" "$LOGNAME" "${EPOCHREALTIME/,/.}" "$3" >> "$JOURNAL"
}
trap 'note end cancelled; exit 143' TERM
"""
_SCRIPT = r"""
note start
sleep "$1" & wait $! || { note end cancelled; exit 143; }
if [ "$2" = 0 ]; then note end completed; else note end failed; fi
exit "$2"
"""


def draw_request(plan, request_id, journal):
    """Return some orders, and the positions of those to cancel.

    Only endless jobs are cancelled: one that ends as it is stopped could not know which of the two it was.
    """
    orders, doomed = [], []
    for position in range(4):
        seconds, exit_code, retries = plan.choice([0.05, 0.5, 2]), 0, 0
        if (kind := plan.random()) < 0.2:
            seconds = _ENDLESS_SECONDS
            doomed.append(position)
        elif kind < 0.35:
            exit_code, retries = 1, plan.choice([0, 1])
        orders.append(order(f"{request_id}-j{position}", _SCRIPT, [str(seconds), str(exit_code)], journal, retries))
    return orders, doomed


def lasting(name, seconds, journal):
    return order(name, _SCRIPT, [str(seconds), "0"], journal, retries=0)


def endless(name, journal):
    return order(name, _SCRIPT, [str(_ENDLESS_SECONDS), "0"], journal, retries=0)


def order(name, script, arguments, journal, retries):
    template = job_pb2.JobTemplate(
        command=["bash", "-c", _PREAMBLE + script, "work", *arguments],
        env={"JOURNAL": str(journal)},
        requests={"cpu": "1"},
        retries=retries,
        pool=POOL,
    )
    entry = {"name": name, "requests": {"cpu": 1000}, "retries": retries, "members": 0, "gang": False, "pool": POOL}
    return Order(entry, job_pb2.JobSpec(name=name, template=template))
