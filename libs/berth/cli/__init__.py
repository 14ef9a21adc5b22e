"""The `berth` command. Each command imports what it needs when it runs, so that all of them start quickly."""

import gc
import os
import sys

from berth._errors import BerthError
from berth.cli.exit_status import ExitStatus
from berth.cli.output import tell
from berth_core.errors import InputError


def main() -> None:
    chosen = sys.argv[1] if len(sys.argv) > 1 else ""
    gc.set_threshold(100_000)  # Imports make many objects and little garbage.
    # gRPC would write its own remarks on lost connections among the command's.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        try:
            from berth.cli.app import build_app

            build_app(chosen)(prog_name="berth")
        finally:
            gc.freeze()  # Spares Python a search through every module's objects as it exits.
            sys.stdout.flush()
    except (BerthError, InputError) as error:
        tell(f"error: {error}")
        sys.exit(ExitStatus.ERROR)
    except KeyboardInterrupt:
        sys.exit(ExitStatus.INTERRUPTED)
    except UnicodeEncodeError as error:
        tell(f"error: {error.object!r} is not valid {error.encoding} text")
        sys.exit(ExitStatus.ERROR)
    except OSError as error:
        # Python flushes once more as it exits, and would report the same failure again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            tell(f"error: {_explain(error)}")
        sys.exit(ExitStatus.ERROR)


def _explain(error: OSError) -> str:
    """A relative path in a deleted folder fails with no path to show."""
    try:
        if isinstance(error, FileNotFoundError) and not error.filename:
            os.getcwd()
    except FileNotFoundError:
        return "the current folder has been removed; change to another"
    return str(error)
