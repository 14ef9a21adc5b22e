"""Reads a list of jobs in the columns of Alibaba's GPU cluster trace."""

from collections.abc import Sequence
from typing import NamedTuple

from berth.replay.workload import Workload
from berth_api.v1.job_pb2 import JobTemplate
from berth_core.errors import InputError
from berth_core.jobspec.pod import MAX_NAME_LENGTH
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, WHOLE_GPU
from berth_core.syntax.csv_tables import Row, read_table
from berth_core.syntax.labels import check_label_value
from berth_core.syntax.node_files import GPU_MODEL_LABEL
from berth_core.syntax.quantities import MAX_AMOUNT

_REQUIRED = ("name", "cpu_milli", "memory_mib")
_OPTIONAL = ("num_gpu", "gpu_milli", "gpu_spec")
_UNUSED = ("qos", "pod_phase", "creation_time", "deletion_time", "scheduled_time")
_TIMED = ("arrival_time", "run_time", "time_limit", "user", "members", "priority")
_NAMES_OF_SUMS = ("total", "totals", "sum", "grand total")


class Needs(NamedTuple):
    cpu_milli: int
    memory_mib: int
    gpus: int  # Whole ones.
    gpu_models: tuple[str, ...]
    gpu_share: int = 0  # Thousandths of one, in place of whole ones.

    @property
    def gpu_milli(self) -> int:
        return self.gpus * WHOLE_GPU + self.gpu_share


def is_swf(filename: str) -> bool:
    return filename.lower().endswith((".swf", ".swf.gz"))


def read_rows(content: bytes, filename: str, required: Sequence[str]) -> list[Row]:
    if filename.lower().endswith((".yaml", ".yml", ".json")):
        raise InputError(f"{filename}: a replay reads jobs only from CSV; give it the columns {', '.join(required)}")
    rows = read_table(content, filename, (*_REQUIRED, *_OPTIONAL, *_UNUSED, *_TIMED), required=required)
    if not rows:
        raise InputError(f"{filename} has no jobs; add a row for each under the header")
    *others, last = rows
    is_named_so = last.text("name").casefold() in _NAMES_OF_SUMS
    if is_named_so and last.integer("cpu_milli") == sum(row.integer("cpu_milli") for row in others):
        raise last.error("name", "this looks like a row of sums, so remove or rename it")
    return rows


def read_jobs(content: bytes, filename: str, *, shared_gpus: bool = False) -> Workload:
    if is_swf(filename):
        raise InputError(f"{filename} is a log of jobs that arrive and end; add --timed to replay it")
    rows = read_rows(content, filename, _REQUIRED)
    names, needs = [read_name(row) for row in rows], [read_needs(row, shared_gpus=shared_gpus) for row in rows]
    return Workload(
        names=names,
        shapes=needs,
        templates={shape: template_for(shape) for shape in set(needs)},
        notes=[*share_notes(rows, shared_gpus=shared_gpus), *_notes(rows)],
    )


def read_name(row: Row) -> str:
    name = row.text("name")
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise row.error("name", f"give the job a name of up to {MAX_NAME_LENGTH} printable characters")
    return name


def read_needs(row: Row, default_memory_mib: int | None = None, *, shared_gpus: bool) -> Needs:
    memory_mib = row.integer("memory_mib", default_memory_mib)
    if memory_mib << 20 > MAX_AMOUNT:
        raise row.error("memory_mib", "that is too much; write it in MiB, not in bytes")
    count, thousandths = row.integer("num_gpu", 0), row.integer("gpu_milli", 0)
    gpus, share = max(count, -(-thousandths // WHOLE_GPU)), 0
    if shared_gpus and thousandths % WHOLE_GPU:
        if gpus > 1:
            raise row.error(
                "gpu_milli",
                f"a share is a part of one GPU, but this job needs {gpus:,}. For whole GPUs, give their number in "
                "num_gpu and 1000 here, or leave out --shared-gpus",
            )
        gpus, share = 0, thousandths
    return Needs(row.integer("cpu_milli"), memory_mib, gpus, _read_models(row), share)


def _read_models(row: Row) -> tuple[str, ...]:
    models = {model.strip() for model in row.text("gpu_spec").split("|")} - {""}
    try:
        return tuple(sorted(map(check_label_value, models)))
    except InputError as error:
        raise row.error("gpu_spec", f'join GPU models with "|", as in T4|V100M32 ({error})') from None


def template_for(needs: Needs) -> JobTemplate:
    requests = {CPU: f"{needs.cpu_milli}m", MEMORY: f"{needs.memory_mib}Mi"}
    if needs.gpus:
        requests[GPU] = str(needs.gpus)
    selector = f"{GPU_MODEL_LABEL} in ({','.join(needs.gpu_models)})" if needs.gpu_models else ""
    annotations = {GPU_SHARE: str(needs.gpu_share / WHOLE_GPU)} if needs.gpu_share else {}
    # Every job needs a command, though a simulated cluster never runs it.
    return JobTemplate(command=["true"], requests=requests, annotations=annotations, node_selector=selector)


def share_notes(rows: list[Row], *, shared_gpus: bool) -> list[str]:
    partial = sum(row.integer("gpu_milli", 0) % WHOLE_GPU > 0 for row in rows)
    if partial and not shared_gpus:
        return [f"gpu_milli is rounded up for {partial:,} of {len(rows):,} jobs. To obey it, add --shared-gpus."]
    if shared_gpus and not partial:
        return ["no job has a gpu_milli from 1 to 999, so no GPU is shared."]
    return []


def _notes(rows: list[Row]) -> list[str]:
    notes = []
    if unused := [column for column in (*_UNUSED, *_TIMED) if column in rows[0].cells]:
        notes.append(f"jobs go in the file's order and never finish, so this is not used: {', '.join(unused)}.")
    if repeats := len(rows) - len({row.text("name") for row in rows}):
        notes.append(f"an earlier job's name is repeated in {repeats:,} of {len(rows):,} rows; each is a separate job.")
    return notes
