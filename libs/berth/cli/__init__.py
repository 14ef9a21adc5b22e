"""The `berth` command. Each command imports what it needs when it runs, so that all of them start quickly."""

import os
import sys

from berth._errors import BerthError
from berth.cli.exit_status import ExitStatus
from berth.cli.output import tell
from berth_core.errors import InputError


def main() -> None:
    # gRPC would write its own remarks on lost connections among the command's.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        try:
            from berth.cli.app import app

            app(prog_name="berth")
        finally:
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
            tell(f"error: {error}")
        sys.exit(ExitStatus.ERROR)
