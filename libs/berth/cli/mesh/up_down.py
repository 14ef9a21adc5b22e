"""`berth up`, `reload`, `down` and `serve`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from berth.cli.options import StateDir
from berth.cli.output import tell

Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to serve. Off loopback, it needs TLS.")]


def up(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The configuration. Default: one cluster, this machine.")
    ] = None,
    state_dir: StateDir = None,
    listen: Listen = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once ready, and leave it running.")] = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="Serve Prometheus metrics, on loopback.")] = False,
) -> None:
    """Start the services on this machine, and keep them running."""
    from berth._sign_in.kept import latest_address
    from berth.supervisor.start import start_mesh

    if (signed_in := latest_address()) and not (state_dir or os.environ.get("BERTH_STATE_DIR")):
        tell(f'Commands go to {signed_in}, where you are signed in, until "berth logout" or unless given --state-dir.')
    raise typer.Exit(start_mesh(config, state_dir, listen, detach=detach, metrics=metrics))


def reload(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The configuration. Default: the file that was used last.")
    ] = None,
    state_dir: StateDir = None,
) -> None:
    """Add, change and remove clusters and teams under "berth up". The scheduler does not restart."""
    from berth.supervisor.reload import reload_mesh

    changes = reload_mesh(config, state_dir)
    done = {"added": changes.added, "changed": changes.changed + changes.people, "removed": changes.removed}
    print("\n".join(f"{verb} {name}" for verb, names in done.items() for name in names) or "no cluster has changed")
    if changes.need_restart:
        tell(f'warning: these take effect only after "berth down" and "berth up": {", ".join(changes.need_restart)}')


def down(state_dir: StateDir = None) -> None:
    """Stop the services. Jobs keep running, and the next "berth up" finds them."""
    from berth.supervisor.files import MeshDir
    from berth.supervisor.stop import stop_mesh

    folder = MeshDir(state_dir)
    print("stopped" if stop_mesh(folder) else f"nothing is running in {folder.path}")


def serve(
    service: Literal["submit", "sampler", "decision", "commit", "rebalancer", "console", "agent"],
    config: Annotated[Path, typer.Option(metavar="FILE", help="The configuration.")],
    listen: Listen = None,
    cluster: Annotated[str | None, typer.Option(metavar="NAME", help="The cluster that an agent acts for.")] = None,
    health_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Also answer health checks here, without TLS.")
    ] = None,
    metrics_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here, without TLS.")
    ] = None,
    join: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Have an agent dial the mesh here. Commas part several.")
    ] = None,
    join_token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help='Holds what "berth clusters invite" printed.')
    ] = None,
    state_dir: StateDir = None,
) -> None:
    """Run one service in the foreground."""
    # The matrices are small, and threads would only fight the other services for the cores. NumPy reads this on import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from berth.supervisor.ports import split_address
    from berth_runtime.config.loader import load_config
    from berth_runtime.launch import run_service

    if cluster is not None and service != "agent":
        raise typer.BadParameter("only an agent acts for one cluster", param_hint="--cluster")
    if join is not None and service != "agent":
        raise typer.BadParameter("only an agent joins a mesh", param_hint="--join")
    if join is not None and listen is not None:
        raise typer.BadParameter("an agent with --join listens on no port", param_hint="--listen")
    if join is None and join_token_file is not None:
        raise typer.BadParameter("give the mesh's address too, with --join", param_hint="--join-token-file")
    addresses = {"--listen": listen, "--health-listen": health_listen, "--metrics-listen": metrics_listen}
    for option, address in addresses.items():
        if address is not None:
            split_address(address, option)
    joining = None
    if join is not None:
        from berth._endpoint import trusted_roots
        from berth_runtime.service import Join

        submits = join.replace(",", " ").split() or [join]
        for address in submits:
            split_address(address, "--join")
        joining = Join(submits, join_token_file, trusted_roots(), bool(os.environ.get("BERTH_CA_FILE")))
    settings = load_config(config, joined=joining is not None)
    if state_dir:
        settings = settings.model_copy(update={"state_dir": state_dir.expanduser().absolute()})
    run_service(
        service,
        settings,
        listen=listen,
        cluster=cluster,
        config_path=config,
        health_listen=health_listen,
        metrics_listen=metrics_listen,
        join=joining,
    )
