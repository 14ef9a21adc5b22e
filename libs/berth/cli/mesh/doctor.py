"""`berth doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from berth.cli.exit_status import ExitStatus
from berth.cli.options import Output, StateDir
from berth.cli.output import print_json_array, print_table


def doctor(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The configuration. Default: that of the running mesh.")
    ] = None,
    agent: Annotated[bool, typer.Option("--agent", help="Check only what an agent needs of --config.")] = False,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Say what to mend. Checks the configuration, certificates, ledger, services and agents."""
    import logging

    import uvloop

    from berth.doctor.examination import examine
    from berth_api.v1.status_pb2 import Verdict

    if agent and config is None:
        raise typer.BadParameter("name the agent's configuration with --config", param_hint="--agent")
    logging.disable()  # What a service would log is in the report.
    checks = uvloop.run(examine(config, state_dir, agent=agent))
    verdicts = [Verdict.Name(check.verdict).removeprefix("VERDICT_").lower() for check in checks]
    rows = [(verdict, each.subject, each.topic, each.message) for verdict, each in zip(verdicts, checks, strict=True)]
    if output == "json":
        print_json_array(dict(zip(("verdict", "subject", "topic", "message"), row, strict=True)) for row in rows)
    else:
        # What needs mending goes last, where it stays on the screen.
        rows.sort(key=lambda row: (row[0] == "fault", row[0] != "ok"))
        print_table(("VERDICT", "SUBJECT", "TOPIC", "MESSAGE"), rows)
        print(f"faults: {verdicts.count('fault')}, warnings: {verdicts.count('warning')}")
    raise typer.Exit(ExitStatus.ERROR if "fault" in verdicts else ExitStatus.OK)


def register(app: typer.Typer) -> None:
    app.command()(doctor)
