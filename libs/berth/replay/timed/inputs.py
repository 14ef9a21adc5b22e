"""Reads a timed replay's files."""

from pathlib import Path

from berth.replay.inputs import content_of, read_fleet
from berth.replay.job_list import is_swf
from berth.replay.timed.job_table import read_job_table
from berth.replay.timed.swf import read_swf
from berth.replay.timed.trial import TimedInputs
from berth_core.errors import InputError


def read_inputs(
    nodes_file: Path, jobs_file: Path, cluster_count: int, *, gangs: bool, shared_gpus: bool = False
) -> TimedInputs:
    nodes = read_fleet(nodes_file, cluster_count)
    content, filename = content_of(jobs_file, "--jobs"), str(jobs_file)
    if is_swf(filename):
        if shared_gpus:
            raise InputError("a .swf log has no GPUs. Leave out --shared-gpus, or give CSV with the column gpu_milli.")
        return TimedInputs(nodes, cluster_count, read_swf(content, filename, gangs=gangs))
    if gangs:
        raise InputError(f"--gangs is for a .swf log. Leave it out, and give {filename} the column members.")
    return TimedInputs(nodes, cluster_count, read_job_table(content, filename, shared_gpus=shared_gpus), shared_gpus)
