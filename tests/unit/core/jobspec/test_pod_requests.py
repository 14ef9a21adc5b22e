import pytest

from berth_core.jobspec.pod_spec.requests import pod_requests

GPU = "nvidia.com/gpu"
GI = 2**30


def asks(cpu=None, **more):
    return {"name": "c", "resources": {"requests": more if cpu is None else {"cpu": cpu, **more}}}


def sidecar(container):
    return container | {"restartPolicy": "Always"}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"containers": [asks(1), asks(2)], "initContainers": [asks(4), asks(1)]}, {"cpu": 4000}),
        ({"containers": [asks(1)], "initContainers": [sidecar(asks(1)), asks(3)]}, {"cpu": 4000}),
        ({"containers": [asks(1)], "initContainers": [asks(3), sidecar(asks(1))]}, {"cpu": 3000}),
        (
            {"containers": [asks(1, memory="2Gi")], "initContainers": [asks(2, memory="1Gi")]},
            {"cpu": 2000, "memory": 2 * GI},
        ),
        ({"containers": [{"resources": {"limits": {"cpu": 2}}}]}, {"cpu": 2000}),
        ({"containers": [{"resources": {"limits": {"cpu": 2}, "requests": {"cpu": 0}}}]}, {}),
        (
            {
                "containers": [asks(1, memory="1Gi", **{GPU: 1})],
                "resources": {"requests": {"cpu": 4}},
                "overhead": {"cpu": "250m"},
            },
            {"cpu": 4250, "memory": GI, GPU: 1},
        ),
        ({"containers": [asks(1)], "resources": {"limits": {"cpu": 4}}}, {"cpu": 1000}),
        ({"containers": [asks()], "resources": {"limits": {"cpu": 4}}}, {"cpu": 4000}),
        ({"containers": [asks(memory="400m"), asks(memory="400m")]}, {"memory": 1}),
        ({"containers": [asks(memory="8Ei"), asks(memory="8Ei")]}, {"memory": 2**63 - 1}),
    ],
)
def test_a_pods_request_is_counted_as_in_kubernetes(spec, expected):
    assert dict(pod_requests(spec)) == expected | {"pods": 1}


def test_a_sidecar_is_not_counted_as_a_plain_init_container():
    eight = asks(**{GPU: 8})
    assert dict(pod_requests({"containers": [eight], "initContainers": [sidecar(eight)]}))[GPU] == 16
    assert dict(pod_requests({"containers": [eight], "initContainers": [eight]}))[GPU] == 8


@pytest.mark.parametrize(
    ("wanted", "allocated", "applied", "reason", "charged"),
    [(4, 2, 1, "Deferred", 4), (1, 1, 3, "", 3), (1, 3, 2, "", 3), (64, 2, 2, "Infeasible", 2)],
)
def test_a_resize_is_charged_at_its_largest(wanted, allocated, applied, reason, charged):
    status = {
        "conditions": [{"type": "PodResizePending", "reason": reason}],
        "containerStatuses": [asks(applied) | {"allocatedResources": {"cpu": allocated}}],
    }
    assert dict(pod_requests({"containers": [asks(wanted)]}, status))["cpu"] == charged * 1000
