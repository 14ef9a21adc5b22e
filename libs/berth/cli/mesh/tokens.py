"""`berth token`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berth.cli.options import Output, Reason, StateDir, call, connect, parse_duration
from berth.cli.output import print_json, print_json_array, print_table, tell

if TYPE_CHECKING:
    from berth_api.v1.token_pb2 import Token

commands = typer.Typer(no_args_is_help=True, help="Make, list and revoke users' tokens.")


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="token")


@commands.command()
def create(
    user: Annotated[str, typer.Argument(metavar="USER", help="Whom the token identifies.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="What jobs' histories call it.")] = "default",
    admin: Annotated[bool, typer.Option("--admin", help="Give it an administrator's rights.")] = False,
    expires: Annotated[
        float | None,
        typer.Option(parser=parse_duration, metavar="DURATION", help="Its lifetime, such as 90d. Default: no end."),
    ] = None,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Make a token and print it, this once. Only for administrators."""
    response = call(
        "token", "CreateToken", state_dir, user=user, name=name, admin=admin, lifetime_seconds=expires, reason=reason
    )
    if output == "json":
        print_json({**_facts(response.token), "token": response.secret})
    else:
        print(response.secret, flush=True)
        tell(f'This is the token "{name}" of {user}, for BERTH_TOKEN. Berth cannot show it again.')


@commands.command("list")
def list_tokens(
    user: Annotated[str, typer.Option(metavar="NAME", help="Only this user's tokens.")] = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """List your tokens, or as an administrator everyone's."""
    from berth_api.v1.token_pb2 import ListTokensRequest

    with connect(state_dir) as client:
        pages = client._transport.pages("ListTokens", ListTokensRequest(user=user))
        tokens = [_facts(token) for page in pages for token in page.tokens]
    if output == "json":
        print_json_array(tokens)
        return
    print_table(
        ("USER", "NAME", "ROLE", "STATE", "CREATOR", "CREATED", "EXPIRES"),
        (
            (
                *(token["user"], token["name"], "admin" if token["admin"] else "user", token["state"]),
                *(token["creator"], token["create_time"], token["expire_time"]),
            )
            for token in tokens
        ),
    )


@commands.command()
def revoke(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The token's name.")],
    user: Annotated[str, typer.Option(metavar="NAME", help="Whose it is. Default: yours.")] = "",
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """End a token, and the streams that are open with it. Its jobs go on."""
    token = call("token", "RevokeToken", state_dir, user=user, name=name, reason=reason).token
    if output == "json":
        print_json(_facts(token))
    else:
        print(f'revoked the token "{token.name}" of {token.user}')


def _facts(token: "Token") -> dict[str, Any]:
    stamps = {"create_time": token.create_time, "expire_time": token.expire_time, "revoke_time": token.revoke_time}
    times = {key: stamp.ToDatetime(UTC) if stamp.seconds else None for key, stamp in stamps.items()}
    has_expired = times["expire_time"] is not None and times["expire_time"] <= datetime.now(UTC)
    state = "revoked" if times["revoke_time"] else "expired" if has_expired else "valid"
    facts = {"user": token.user, "name": token.name, "admin": token.admin, "state": state, "creator": token.creator}
    return {**facts, **times}
