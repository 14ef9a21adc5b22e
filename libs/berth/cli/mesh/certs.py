"""`berth certs`."""

import enum
import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from berth.cli.output import tell

_FILES = {
    "ca": "ca.crt",
    "cert": "service.crt",
    "key": "service.key",
    "publicCert": "public.crt",
    "publicKey": "public.key",
}


class Step(enum.StrEnum):
    ADD = "add"
    SWITCH = "switch"
    DROP = "drop"


def certs(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name or IP address that users reach Submit by.")
    ] = None,
    replace_authority: Annotated[
        Step | None, typer.Option(help="Take a step in replacing the authority while Berth runs. Each names the next.")
    ] = None,
) -> None:
    """Make or renew the certificates for TLS. Prints the configuration that uses them."""
    from berth._cert_set import make_set
    from berth_runtime.rpc.tls import hosts_of

    folder = folder.expanduser().absolute()
    public = make_set(folder, host or [], replace_authority)
    if replace_authority:
        _tell_what_is_next(folder, replace_authority)
        return
    print("tls:")
    for key, name in _FILES.items():
        print(f"  {key}: {json.dumps(str(folder / name), ensure_ascii=False)}")
    tell(f"Valid until {public.not_valid_after_utc:%Y-%m-%d}, for {', '.join(hosts_of(public))}.")
    tell(f"Users need a copy of ca.crt: export BERTH_CA_FILE={shlex.quote(str(folder / 'ca.crt'))}")
    tell("An agent on another machine needs ca.crt, and agent.crt and agent.key as its cert and key.")
    tell("No service needs ca.key. Keep it safe, to renew with.")


def _tell_what_is_next(folder: Path, step: Step) -> None:
    from berth._cert_set import authorities_in
    from berth_runtime.rpc.tls import name_of

    new = name_of(authorities_in(folder)[-1])
    then = f"Then run: berth certs {shlex.quote(str(folder))} --replace-authority"
    if step is Step.ADD:
        tell(f"ca.crt now trusts {new} too.")
        tell("Copy ca.crt to every service, agent, worker and user that has a copy. Joined agents are sent it.")
        tell(f'Wait until "berth doctor" reaches every service and agent, joined ones too, and each trusts {new}.')
        tell(f"{then} switch")
    elif step is Step.SWITCH:
        tell(f"The service, agent and public certificates are now from {new}, and have new keys.")
        tell("Copy each certificate and its key to those that hold them.")
        tell("A join token from before the first step no longer works.")
        tell(f'Wait until "berth doctor" shows no certificate from another authority than {new}.')
        tell(f"{then} drop")
    else:
        tell(f"ca.crt now trusts only {new}.")
        tell("Copy ca.crt out again. Whoever has it refuses the old certificates on every new connection.")


def register(app: typer.Typer) -> None:
    app.command()(certs)
