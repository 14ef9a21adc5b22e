"""`berth console`."""

from typing import Annotated

import typer

from berth.cli.options import StateDir


def console(
    no_open: Annotated[bool, typer.Option("--no-open", help="Only print the link.")] = False,
    state_dir: StateDir = None,
) -> None:
    """Print a link that signs one browser in to the console as you, once, and open it."""
    import webbrowser

    from berth._sign_in.console_link import make_link
    from berth._sign_in.flows import has_browser

    print(link := make_link(state_dir), flush=True)
    if not no_open and has_browser():
        webbrowser.open(link)
