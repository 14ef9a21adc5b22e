"""The checker's rules for single GPUs, from the device numbers in the journals. It imports nothing of Berth."""

import math
from collections import Counter, defaultdict

GPU, SHARE, WHOLE = "nvidia.com/gpu", "berth/gpu-share", 1000


def _device_loads(history):
    """Yield each start once for each of its devices, with the device's name and all that is on it just after."""
    for cluster, journal in history["journals"].items():
        on_device, live = defaultdict(dict), {}
        for entry in journal:
            if entry["event"] == "start":
                live[entry["uid"]] = [f"GPU {number} of {cluster}/{entry['node']}" for number in entry.get("gpus", ())]
                for device in live[entry["uid"]]:
                    on_device[device][entry["uid"]] = entry["requests"].get(SHARE, WHOLE)
                    yield entry, device, on_device[device]
            else:
                for device in live.pop(entry["uid"], ()):
                    on_device[device].pop(entry["uid"], None)


def _overfilled(facts):
    for start, device, runs in _device_loads(facts.history):
        if (shared := sum(amount for amount in runs.values() if amount < WHOLE)) > WHOLE:
            yield f"{start['uid']} took {device} to {shared} thousandths"


def _whole_gpu_shared(facts):
    for _, device, runs in _device_loads(facts.history):
        if len(runs) > 1 and WHOLE in runs.values():
            yield f"{device} had {', '.join(runs)} at once, and one of them asked for all of it"
    yield from _taken_from_the_release(facts.history)


def _by_the_release(history, cluster, start):
    """Its agents count GPUs, and number none."""
    return start["time"] < history.get("upgraded", {}).get(cluster, -math.inf)


def _taken_from_the_release(history):
    """The runs that the release started must still have as many devices to themselves as they asked for."""
    for cluster in history["journals"].keys() & history.get("upgraded", {}):
        unnumbered, numbered = defaultdict(dict), defaultdict(dict)  # By node, and then by run.
        for entry in history["journals"][cluster]:
            node, uid = entry["node"], entry["uid"]
            if entry["event"] == "end":
                unnumbered[node].pop(uid, None)
                numbered[node].pop(uid, None)
            elif _by_the_release(history, cluster, entry):
                unnumbered[node][uid] = entry["requests"].get(GPU, 0)
            elif entry.get("gpus") and (kept := sum(unnumbered[node].values())):
                numbered[node][uid] = entry["gpus"]
                if kept + len(set().union(*numbered[node].values())) > history["nodes"][cluster][node].get(GPU, 0):
                    yield f"{uid} took one of the {kept} GPUs of {cluster}/{node} that runs of the release have"


def _wrong_devices(facts):
    """Without this, the other two would pass a journal that names no devices, or ever new ones."""
    for cluster, journal in facts.history["journals"].items():
        for start in (entry for entry in journal if entry["event"] == "start"):
            numbers, requests = start.get("gpus", []), start["requests"]
            if _by_the_release(facts.history, cluster, start) and SHARE not in requests:
                continue
            present = range(facts.history["nodes"][cluster].get(start["node"], {}).get(GPU, 0))
            wanted = requests.get(GPU, 0) + (SHARE in requests)
            if not len(numbers) == len(set(numbers).intersection(present)) == wanted:
                yield f"{start['uid']} needs {wanted} of its node's {len(present)} GPUs, and got {numbers}"


def tally(facts):
    """Count what the rules had to judge."""
    counts = Counter({"in all": 0, "beside another": 0})
    for start, _, runs in _device_loads(facts.history):
        if SHARE in start["requests"]:
            request = facts.request_by_id(str(start["job"])) or {}
            counts["in all"] += 1
            counts[f"of {start['requests'][SHARE]} thousandths"] += 1
            counts["beside another"] += len(runs) > 1
            counts["that filled their GPU"] += sum(runs.values()) == WHOLE
            counts["in gangs"] += request.get("gang", False)
            counts["with a time limit"] += request.get("time_limit", 0) > 0
    return counts


RULES = {"gpu-overfilled": _overfilled, "whole-gpu-shared": _whole_gpu_shared, "wrong-gpus": _wrong_devices}
