import pytest

from berth.replay.job_list import read_jobs
from berth_core.errors import InputError
from berth_core.syntax.node_files import GPU_MODEL_LABEL

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec"


def read(*rows, header=HEADER, **options):
    return read_jobs("\n".join([header, *rows]).encode(), "jobs.csv", **options)


def submitted(workload):
    return [job for request in workload.requests() for job in request.jobs]


@pytest.mark.parametrize(
    ("cells", "gpus", "selector"),
    [
        pytest.param("0,0,", None, "", id="no GPU"),
        pytest.param(",,", None, "", id="empty cells"),
        pytest.param("1,460,", "1", "", id="part of a GPU is a whole one"),
        pytest.param("0,1,", "1", "", id="a part with no count is not lost"),
        pytest.param("8,1000,", "8", "", id="several GPUs"),
        pytest.param("1,1000,T4 | A10|T4", "1", f"{GPU_MODEL_LABEL} in (A10,T4)", id="models"),
    ],
)
def test_a_row_becomes_a_job(cells, gpus, selector):
    (job,) = submitted(read(f"train,1500,64,{cells}"))
    requests = job.template.requests
    assert (job.name, requests["cpu"], requests["memory"]) == ("train", "1500m", "64Mi")
    assert (requests.get("nvidia.com/gpu"), job.template.node_selector) == (gpus, selector)


@pytest.mark.parametrize(
    ("cells", "gpus", "share"),
    [
        ("1,460", None, "0.46"),
        ("0,1", None, "0.001"),
        (",999", None, "0.999"),
        ("1,0", "1", None),
        ("1,2000", "2", None),
    ],
)
def test_with_shared_gpus_a_part_of_one_is_a_share(cells, gpus, share):
    (job,) = submitted(read(f"train,1,1,{cells},", shared_gpus=True))
    assert (job.template.requests.get("nvidia.com/gpu"), job.template.annotations.get("berth/gpu-share")) == (
        gpus,
        share,
    )


@pytest.mark.parametrize("cells", ["2,500", "1,1500", "0,1001"])
def test_a_share_of_several_gpus_is_refused(cells):
    with pytest.raises(InputError, match=r"line 2: gpu_milli .* a part of one GPU, but this job needs 2"):
        read(f"train,1,1,{cells},", shared_gpus=True)


def test_order_holds_across_requests_and_equal_jobs_share_a_template():
    names = [f"job-{index}" for index in range(2001)]
    workload = read(*(f"{name},1,1" for name in names), header="name,cpu_milli,memory_mib")
    assert [len(request.jobs) for request in workload.requests()] == [1000, 1000, 1]
    assert [job.name for job in submitted(workload)] == names
    assert len(workload.templates) == 1


def test_notes_name_each_departure_from_the_file():
    rounded, unused, repeated = read("a,1,1,1,500,,LS", "a,1,1,1,1000,,BE", header=f"{HEADER},qos").notes
    assert "rounded up for 1 of 2 jobs. To obey it, add --shared-gpus" in rounded
    assert "not used: qos" in unused
    assert "repeated in 1 of 2 rows" in repeated
    assert read("a,1,1,1,1000,").notes == []


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("", "jobs.csv has no jobs"),
        ("a,1,1,,,\nb,2,2,,,\nTotal,3,3,,,", "row of sums"),
        (",1,1,0,0,", "line 2: name is empty"),
        ("a,,1,0,0,", "line 2: cpu_milli is empty"),
        ("a,1,1,0.5,0,", 'line 2: num_gpu is "0.5"'),
        ("a,1,99999999999999,0,0,", "in MiB, not in bytes"),
        ('a,1,1,1,0,"T4,A10"', 'line 2: gpu_spec is "T4,A10"'),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(row, complaint):
    with pytest.raises(InputError, match=complaint):
        read(row)
