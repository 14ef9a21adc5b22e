"""`berth certs`."""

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


def certs(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name or IP address that users reach Submit by.")
    ] = None,
) -> None:
    """Make or renew the certificates for TLS. Prints the configuration that uses them."""
    from berth._cert_set import make_set
    from berth_runtime.rpc.tls import hosts_of

    folder = folder.expanduser().absolute()
    public = make_set(folder, host or [])
    print("tls:")
    for key, name in _FILES.items():
        print(f"  {key}: {json.dumps(str(folder / name), ensure_ascii=False)}")
    tell(f"Valid until {public.not_valid_after_utc:%Y-%m-%d}, for {', '.join(hosts_of(public))}.")
    tell(f"Users need a copy of ca.crt: export BERTH_CA_FILE={shlex.quote(str(folder / 'ca.crt'))}")
    tell("An agent on another machine needs ca.crt, and agent.crt and agent.key as its cert and key.")
    tell("No service needs ca.key. Keep it safe, to renew with.")


def register(app: typer.Typer) -> None:
    app.command()(certs)
