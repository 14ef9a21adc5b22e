"""`berth up`, `down` and `serve`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from berth.cli.options import StateDir

Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A loopback address to serve on.")]


def up(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The configuration. Default: one cluster, this machine.")
    ] = None,
    state_dir: StateDir = None,
    listen: Listen = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once ready, and leave it running.")] = False,
) -> None:
    """Start the services on this machine, and keep them running."""
    from berth.supervisor.start import start_mesh

    raise typer.Exit(start_mesh(config, state_dir, listen, detach=detach))


def down(state_dir: StateDir = None) -> None:
    """Stop the services. Jobs keep running, and the next "berth up" finds them."""
    from berth.supervisor.files import MeshDir
    from berth.supervisor.stop import stop_mesh

    folder = MeshDir(state_dir)
    print("stopped" if stop_mesh(folder) else f"nothing is running in {folder.path}")


def serve(
    service: Literal["submit", "sampler", "decision", "commit", "agent"],
    config: Annotated[Path, typer.Option(metavar="FILE", help="The configuration.")],
    listen: Listen = None,
    cluster: Annotated[str | None, typer.Option(metavar="NAME", help="The cluster that an agent acts for.")] = None,
    state_dir: StateDir = None,
) -> None:
    """Run one service in the foreground."""
    from berth.supervisor.ports import split_loopback
    from berth_runtime.config_file import load_config
    from berth_runtime.launch import run_service

    if cluster is not None and service != "agent":
        raise typer.BadParameter("only an agent acts for one cluster", param_hint="--cluster")
    if listen is not None:
        split_loopback(listen, "--listen")
    settings = load_config(config)
    if state_dir:
        settings = settings.model_copy(update={"state_dir": state_dir.expanduser().absolute()})
    run_service(service, settings, listen=listen, cluster=cluster, config_path=config)
