"""A small fleet that three teams are using, with a job in every state, for the console to show."""

import json

from berth import GroupSpec, JobSpec
from tests.support.mesh import wait_until
from tests.support.sharing import waits_for
from tests.support.simulated import reach
from tests.support.users import client_with, make_token

USER = "vision"
_SHARES = {USER: 96, "speech": 48, "robotics": 24}
_TRAIN = 'for step in $(seq 1 300); do echo "step $step loss 0.$((9000 - step * 27))"; done'


def fleet_config(folder):
    def cluster(name, model, count, cpu, gpus):
        capacity = {"cpu": cpu, "memory": f"{cpu * 8}Gi", "nvidia.com/gpu": gpus}
        nodes = [{"name": f"{model}-{n:02}", "capacity": capacity, "labels": {"gpu": model}} for n in range(count)]
        (path := folder / f"{name}.json").write_text(json.dumps(nodes))
        return {"name": name, "connector": "simulated", "nodes": str(path), "pool": "gpu", "labels": {"site": name}}

    folder.mkdir(parents=True, exist_ok=True)
    clusters = [cluster("east", "h100", 24, 64, 8), cluster("west", "a100", 32, 32, 4)]
    return {
        "clusters": [{"name": "local", "connector": "local"}, *clusters],
        "pools": [{"name": "default", "purpose": "This machine"}, {"name": "gpu", "purpose": "Training and serving"}],
    }


def real(name, script, **fields):
    return JobSpec(["sh", "-c", script], name=name, requests={"cpu": "10m", "memory": "64Mi"}, **fields)


def on_gpus(name, gpu, cpu=4, model="", seconds=None, **fields):
    script = {} if seconds is None else {"simulated.berth/duration": seconds}
    return JobSpec(
        ["python", f"{name.partition('-')[0]}.py"],
        name=name,
        pool="gpu",
        gpu=gpu,
        requests={"cpu": cpu, "memory": f"{cpu * 4}Gi"},
        node_selector=model and f"gpu={model}",
        annotations=script,
        **fields,
    )


def fill(mesh):
    """Return USER's token, and the ids of the jobs by name, once each has reached its state."""
    admin, ids = mesh.client(), {}
    tokens = {team: make_token(mesh, team) for team in _SHARES}
    for team, gpus in _SHARES.items():
        admin.set_limit("share", team, pool="gpu", amounts={"nvidia.com/gpu": gpus}, reason="this year's budget")
        admin.set_limit("quota", team, pool="gpu", amounts={"nvidia.com/gpu": gpus * 2}, reason="twice the share")
    mesh.cli("nodes", "cordon", "h100-23", "--cluster", "east", "--reason", "a fan is being replaced")

    def submit(team, *jobs):
        with client_with(mesh, tokens[team]) as client:
            ids.update(zip((job.name for job in jobs), client.submit_many(jobs).ids, strict=True))

    def all_run(name, count):
        wait_until(lambda: len(list(admin.list(group=ids[name], states=["running"]))) == count)

    submit("speech", on_gpus("pretrain-encoder", 8, 48, "h100", group=GroupSpec(8, gang=True)))
    all_run("pretrain-encoder", 8)
    grid = {"lr": ["0.1", "0.01", "0.001"], "batch": [32, 64]}
    submit(
        USER,
        real("train-baseline", f"{_TRAIN}; echo '{{\"accuracy\": 0.91}}' > metrics.json", keep=["metrics.json"]),
        real("train-wide", f"{_TRAIN}; echo 'RuntimeError: the loss is not finite' >&2; exit 3", retries=1),
        real("watch-inbox", 'while :; do echo "$(date +%T) no new images"; sleep 2; done', labels={"app": "inbox"}),
        real("tune-rate", 'echo "lr {lr} batch {batch}"; test {lr} != 0.1', group=GroupSpec(grid=grid)),
        on_gpus("prepare-images", 1, seconds=0),
        on_gpus("train-detector", 8, 32, "h100", after="prepare-images", group=GroupSpec(6)),
        on_gpus("evaluate-detector", 1, after="train-detector"),
        on_gpus("export-detector", 1, after="train-detector"),
        on_gpus("publish-detector", 1, after=["evaluate-detector", "export-detector"]),
        on_gpus("ablate-layers", 2, 8, "a100", group=GroupSpec(60, parallelism=20)),
        on_gpus("decode-video", 1, 32, "a100", group=GroupSpec(3)),  # These leave GPUs with no CPU beside them.
        on_gpus("serve-thumbnails", 0.25, 1, "a100", group=GroupSpec(6)),
        on_gpus("label-archive", 1, after="train-detector"),
        on_gpus("train-obsolete", 1, after="train-detector"),
    )
    submit("robotics", on_gpus("simulate-grasps", 4, 16, "a100", group=GroupSpec(12)))
    submit("speech", on_gpus("transcribe-calls", 1, seconds=0, group=GroupSpec(10)), on_gpus("finetune-accents", 4))
    admin.hold(ids["label-archive"], reason="the labels are being checked")
    admin.cancel(ids["train-obsolete"])
    for name, count in {"train-detector": 6, "ablate-layers": 20, "simulate-grasps": 12}.items():
        all_run(name, count)
    submit("robotics", on_gpus("train-policy", 4))
    submit(USER, on_gpus("pretrain-backbone", 8, 48, "h100", group=GroupSpec(12, gang=True)))
    waits_for(admin, ids["train-policy"], "quota")
    reach(admin, ids["watch-inbox"], "running")
    admin.wait_many([ids[name] for name in ("train-baseline", "train-wide", "tune-rate")], timeout=90)
    return tokens[USER], ids
