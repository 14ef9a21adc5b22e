"""`berth migrate` and `backup`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from berth.cli.options import StateDir
from berth_core.errors import InputError

ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="The configuration that names the ledger.")]
_SQLITE_UPGRADES_ITSELF = "A SQLite ledger needs no migration: the services make and upgrade it."


def register(app: typer.Typer) -> None:
    app.command()(migrate)
    app.command()(backup)


def migrate(
    config: ConfigFile = None,
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="A SQLite ledger, or its state folder, to copy and then retire."),
    ] = None,
    if_unused: Annotated[
        bool, typer.Option("--if-unused", help="Refuse to change the format while a service is connected.")
    ] = False,
) -> None:
    """Make or upgrade a PostgreSQL ledger's tables, or fill it from a SQLite ledger."""
    from berth_ledger.db import open, postgres, schema
    from berth_runtime.config.loader import load_config
    from berth_runtime.config.schema import Config

    if source and if_unused:
        raise InputError("--if-unused is for a change of format; leave it out with --from")
    url = open.ledger_url(load_config(config) if config else Config())
    if url is None:
        raise InputError(
            'no PostgreSQL ledger is named. Give its URL as "ledger" in the file of --config, or in BERTH_LEDGER. '
            + ("That is where the copy goes." if source else _SQLITE_UPGRADES_ITSELF)
        )
    if source:
        _transfer(source, url)
        return
    name, before = postgres.migrate(url, if_unused=if_unused)
    if before == schema.VERSION:
        print(f"the ledger {name} has format {before} already")
    elif before:
        print(f"upgraded the ledger {name} from format {before} to {schema.VERSION}")
    else:
        print(f"made the ledger {name}, in format {schema.VERSION}")


def _transfer(source: Path, url: str) -> None:
    from berth.supervisor.files import MeshDir
    from berth_ledger.db.transfer import transfer

    source = source.expanduser()
    file = MeshDir(source).ledger if source.is_dir() else source
    target, rows = transfer(file, url)
    if rows:
        print(f"copied {file} to {target}: {sum(rows.values()):,} rows, {rows['jobs']:,} of them jobs")
    else:
        print(f"{file} was copied to {target} already")
    print("the SQLite ledger is retired. Start the services with the new one, and the same state folder and store")


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write the copy. It must not exist.")],
    config: ConfigFile = None,
    ledger_only: Annotated[bool, typer.Option("--ledger-only", help="Do not copy the store.")] = False,
    state_dir: StateDir = None,
) -> None:
    """Copy a SQLite ledger, and a folder store to FILE.store, whether or not the services are running."""
    from berth.supervisor.files import MeshDir
    from berth_ledger.db.backup import back_up
    from berth_ledger.db.open import ledger_url
    from berth_runtime.blobs.backup import copy_store, deleting_nothing
    from berth_runtime.config.loader import load_config
    from berth_runtime.config.schema import Config

    settings = load_config(config) if config else Config()
    folder = MeshDir(state_dir or settings.state_dir)
    if not config and folder.config.exists():
        settings = load_config(folder.config)
    if ledger_url(settings) is not None:
        raise InputError('the ledger is in PostgreSQL, and "berth backup" copies only SQLite. Use pg_dump instead.')
    store, store_copy = settings.store.folder or folder.store, Path(f"{file}.store")
    with_store = not ledger_only and not settings.store.bucket and store.is_dir()
    if with_store:
        with deleting_nothing(store):
            back_up(folder.ledger, file, lambda: copy_store(store, store_copy))
    else:
        back_up(folder.ledger, file)
    print(f"copied {folder.ledger} to {file}")
    if with_store:
        print(f"copied the store {store} to {store_copy}")
    elif settings.store.bucket and not ledger_only:
        print(
            f"the store {settings.store.bucket} was not copied. Copy it now with your S3 tools, "
            "or keep it with the bucket's versioning.",
            file=sys.stderr,
        )
    elif settings.store.folder and not ledger_only:
        print(f"the store {store} was not copied, since there is no such folder here", file=sys.stderr)
