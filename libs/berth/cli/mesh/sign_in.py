"""`berth login`, `berth whoami` and `berth logout`."""

import os
from typing import Annotated

import typer

from berth.cli.options import Output, StateDir, connect
from berth.cli.output import harmless, print_json, print_table, tell

_Address = Annotated[
    str, typer.Argument(metavar="[ADDRESS]", help="The mesh's HOST:PORT. Default: BERTH_ADDRESS, or the latest.")
]
_SOURCES = {
    "environment": "BERTH_TOKEN",
    "sign-in": '"berth login"',
    "state-folder": 'the state folder of "berth up"',
}


def login(
    address: _Address = "",
    team: Annotated[str | None, typer.Option(metavar="NAME", help="Which of your teams to work in.")] = None,
    device: Annotated[bool, typer.Option("--device", help="Use a browser on another device.")] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port that the browser returns to. Default: any.")
    ] = 0,
) -> None:
    """Sign in through the mesh's OIDC provider, and use that mesh from now on."""
    from berth._endpoint import Locator
    from berth._sign_in.login import log_in

    address, who = log_in(address, team, device=device, port=port, tell=tell)
    print(harmless(f"signed in to {address} as {who.person}, working as {who.user}"), flush=True)
    if others := [each for each in who.teams if each != who.user]:
        tell(f"Your other teams: {', '.join(others)}. Choose one with --team, or for one program with BERTH_TEAM.")
    if (chosen := os.environ.get("BERTH_TEAM", "").strip()) not in ("", who.user):
        tell(f'Commands will ask for the team "{chosen}" until you unset BERTH_TEAM.')
    session = Locator(None, None, None).session
    if session is None or session.file.address != address:
        names = [name for name in ("BERTH_TOKEN", "BERTH_ADDRESS") if os.environ.get(name)] or ["BERTH_STATE_DIR"]
        tell(f"Commands will not use this sign-in until you unset {' and '.join(names)}.")


def whoami(output: Output = "table", state_dir: StateDir = None) -> None:
    """Show whom the mesh takes you for, and where your credential came from."""
    with connect(state_dir) as client:
        who = client.whoami()
    if output == "json":
        print_json(who)
        return
    person = [("Person", who.person), ("Teams", ", ".join(who.teams))] if who.person else []
    user = [("User", who.user), ("Role", "admin" if who.admin else "user"), ("Mesh", who.address)]
    token = [("Token", f"{who.token}, from {_SOURCES[who.source]}"), ("Expires", who.expire_time or "never")]
    print_table(None, [*person, *user, *token])


def logout(address: _Address = "") -> None:
    """Revoke a sign-in at the provider, and remove it from this machine."""
    from berth._sign_in.login import log_out

    left = log_out(address, tell)
    print(harmless(f"signed out of {left}" if left else f"you were not signed in to {address or 'the mesh'}"))
