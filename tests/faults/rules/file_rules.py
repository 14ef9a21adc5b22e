"""The checker's rule for uploads, inputs, checkpoints, results and logs. It imports nothing of Berth."""

from collections import Counter


def _output(facts, job):
    """What a job with files leaves as its result and its log: its last run's id, and then its upload."""
    runs = facts.runs.get(job["id"])
    return f"{runs[-1].uid if runs else None} {facts.request_of(job)['files']['upload']}"


def _sightings(facts):
    """Yield each run that noted what it found, with that and with what it should have found."""
    noted = {
        entry["uid"]: entry["saw"] for lines in facts.history["journals"].values() for entry in lines if "saw" in entry
    }
    for job_id, runs in facts.real_runs.items():
        if files := (facts.request_by_id(job_id) or {}).get("files"):
            earlier = facts.named.get(files.get("input"))
            due = {
                "upload": [files["upload"]],
                "input": [_output(facts, earlier) if earlier else ""],
                "checkpoint": [""],
            }
            # In the ledger's order, since a run that was given up may start after its successor.
            numbers = {told["uid"]: number for number, told in enumerate(facts.jobs[job_id]["runs"])}
            for run in sorted(runs, key=lambda run: numbers.get(run.uid, len(numbers))):
                if run.uid in noted:
                    yield run, noted[run.uid], due
                if files["checkpoint"]:  # A run that was cut short may or may not have left one.
                    is_sure = run.uid in noted and run.told == run.reason
                    is_sure &= not facts.met_a_full_disk("the store", run.end, runs[-1].start)
                    due = due | {"checkpoint": [run.uid, *([] if is_sure else due["checkpoint"])]}


def _wrong_files(facts):
    for run, saw, due in _sightings(facts):
        for what, found in saw.items():
            if found not in due[what]:
                yield f"run {run.uid} of job {run.job} found the {what} {found!r}, and not {due[what][0]!r}"
    for job_id, fetched in facts.history.get("downloads", {}).items():
        for what, found in fetched.items():
            runs = facts.runs.get(job_id, ())
            if what == "log" and any(facts.met_a_full_disk(run.node, run.start, run.end) for run in runs[-1:]):
                continue  # Output is dropped while the disk is full.
            if job_id in facts.jobs and found != (due := _output(facts, facts.jobs[job_id])):
                yield f"a client got {found!r} as the {what} of job {job_id}, and not {due!r}"


def tally(facts):
    """Count what the rule had to judge."""
    downloads = facts.history.get("downloads", {}).values()
    counts = Counter({"uploads": sum("files" in request for request in facts.asked.values())})
    counts["downloads of results"] = sum("results" in fetched for fetched in downloads)
    counts["uploads and downloads"] = counts.total()
    counts["logs read"] = sum("log" in fetched for fetched in downloads)
    counts.update(f"runs that found their {what}" for _, saw, _ in _sightings(facts) for what in saw if saw[what])
    return counts


RULES = {"wrong-files": _wrong_files}
