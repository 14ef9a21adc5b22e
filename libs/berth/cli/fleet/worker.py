"""`berth worker`."""

import importlib
import json
import os
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from berth.cli.options import StateDir
from berth_core.errors import InputError


def _pairs(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} May be repeated.")


def worker(
    agent: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help='The cluster\'s workerListen address. Default: the one of "berth up".'),
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help='The cluster\'s worker token. Default: the one of "berth up".')
    ] = None,
    join_token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='A token from "berth hosts invite", for a credential of its own.'),
    ] = None,
    ca_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Use TLS, and trust this authority.")] = None,
    allow_unencrypted: Annotated[
        bool, typer.Option("--allow-unencrypted-off-loopback", help="Cross a network without TLS.")
    ] = False,
    cluster: Annotated[str, typer.Option(metavar="NAME", help='Which hosts cluster of "berth up" to join.')] = "",
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The node's name. Default: the host name.")] = "",
    user: Annotated[
        list[str] | None, _pairs("USER=ACCOUNT", 'Run a user\'s jobs as a Unix account; "*" is everyone else.')
    ] = None,
    no_isolation: Annotated[
        bool, typer.Option("--no-isolation", help="Run every job as the worker's own Unix user.")
    ] = False,
    attribute: Annotated[list[str] | None, _pairs("KEY=VALUE", "A label of the node.")] = None,
    capacity: Annotated[list[str] | None, _pairs("RESOURCE=AMOUNT", "Offer this in place of what is found.")] = None,
    ports: Annotated[str, typer.Option(metavar="FIRST-LAST", help="The ports to offer.")] = "31000-31999",
    address: Annotated[
        str, typer.Option(metavar="HOST", help="Where other hosts reach this one. Default: as the agent would.")
    ] = "",
    vm_id: Annotated[str, typer.Option(metavar="ID", help="The machine's id with its provider.")] = "",
    container_engine: Annotated[
        Literal["auto", "podman", "docker", "none"], typer.Option(help="What runs images.")
    ] = "auto",
    worker_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keeps runs and logs. Default: workers/NAME in the state folder.")
    ] = None,
    job_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds the working folders of jobs that run as other accounts.")
    ] = None,
    mps_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Enforce shares of GPUs with the MPS daemon that has its pipes here."),
    ] = None,
    state_dir: StateDir = None,
) -> None:
    """Offer this machine to a hosts cluster, and run its jobs. They go on when the worker stops."""
    from berth.supervisor.files import MeshDir
    from berth.supervisor.ports import split_address
    from berth_connectors.hosts.files import ADDRESS_FILE, TOKEN_FILE
    from berth_core.syntax.labels import check_dns_name
    from berth_runtime.config.runner import RunnerSettings, parse_port_range

    users = _read_pairs(user, "--user")
    if bool(users) == no_isolation:
        raise InputError(
            "--user and --no-isolation contradict each other; give one of them"
            if users
            else "say whom jobs run as. Map users to Unix accounts with --user USER=ACCOUNT, which takes root, or "
            "pass --no-isolation, which lets every job read this worker's token and all else that its user can."
        )
    try:
        port_range = parse_port_range(ports)
    except ValueError as error:
        raise InputError(f"--ports: {error}") from None
    join_token = None
    if join_token_file:
        from berth_runtime.rpc.join_tokens import read_join_token

        if token_file or ca_file:
            raise InputError("--join-token-file takes the place of --token-file and --ca-file; leave those out")
        join_token, token_file = read_join_token(join_token_file, "host"), join_token_file
        if name not in ("", join_token.name):
            raise InputError(
                f'the join token is for the host "{join_token.name}". Leave --name out, or invite "{name}".'
            )
        name = join_token.name
    name = check_dns_name(name or socket.gethostname().lower())
    mesh, address_file, secrets = MeshDir(state_dir), None, []
    if agent is not None:
        split_address(agent, "--agent")
    if agent is None or token_file is None:
        folder, config = _local_cluster(mesh.path, mesh.config, cluster, agent)
        if agent is None:
            address_file = folder / ADDRESS_FILE
            agent = address_file.read_text().strip()
        token_file = token_file or Path(config["workerTokenFile"] or folder / TOKEN_FILE)
        ca_file = ca_file or (Path(config["ca"]) if config["ca"] else None)
        allow_unencrypted = allow_unencrypted or config["allowUnencrypted"]
        secrets.append(mesh.path)

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By name, as "berth serve" does: the client does not depend on what it starts.
    kinds = importlib.import_module("berth_worker.settings")
    settings = kinds.WorkerSettings(
        contact=kinds.Contact(
            address=agent,
            address_file=address_file,
            token_file=token_file,
            ca_file=ca_file,
            allow_unencrypted=allow_unencrypted,
            join_token=join_token,
        ),
        name=name,
        folder=(worker_dir or mesh.path / "workers" / name).expanduser().absolute(),
        runner=RunnerSettings.model_validate(
            {"users": users, "workDir": job_dir, "containerEngine": container_engine, "mpsDir": mps_dir}
        ),
        secrets=(token_file, *secrets),
        vm_id=vm_id,
        address=address.strip("[]"),
        attributes=_read_pairs(attribute, "--attribute"),
        capacity=_read_pairs(capacity, "--capacity"),
        ports=port_range,
    )
    importlib.import_module("berth_worker.main").run_worker(settings)


def _read_pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise InputError(f'{option}: "{text[:80]}" has no name or no "="; write NAME=VALUE')
        if pairs.setdefault(key, value) != value:
            raise InputError(f'{option}: "{key[:80]}" is given twice; keep one')
    return pairs


def _local_cluster(state: Path, resolved: Path, wanted: str, agent: str | None) -> tuple[Path, dict[str, Any]]:
    """Find a hosts cluster of `berth up`. Its token goes to no address but its own."""
    from berth_connectors.hosts.files import ADDRESS_FILE, AUTHORITY_FILE
    from berth_runtime.config.schema import OFFER_CONNECTORS

    config = json.loads(resolved.read_bytes()) if resolved.exists() else {}
    found = {
        each["name"]: each
        for each in config.get("clusters", [])
        if each["connector"] in OFFER_CONNECTORS
        and wanted in ("", each["name"])
        and (file := state / "clusters" / each["name"] / ADDRESS_FILE).exists()
        and agent in (None, file.read_text().strip())
    }
    if len(found) > 1:
        raise InputError(f"say which cluster to join, with --cluster and one of: {', '.join(found)}")
    if not found and agent:
        raise InputError(f"give --join-token-file, or --token-file with the worker token of the cluster at {agent}")
    if not found:
        which = f'hosts cluster "{wanted}"' if wanted else "cluster with the hosts connector"
        raise InputError(f'"berth up" has no {which} in {state}. Add one, or give --agent and --token-file.')
    name, settings = found.popitem()
    folder = state / "clusters" / name
    return folder, {
        "workerTokenFile": settings.get("workerTokenFile"),
        "ca": folder / AUTHORITY_FILE if (folder / AUTHORITY_FILE).exists() else (config.get("tls") or {}).get("ca"),
        "allowUnencrypted": config.get("allowUnencryptedOffLoopback", False),
    }
