"""Runs `berth` inside this process, which spares a hundred starts of Python."""

import json
import runpy
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout


class CommandError(Exception):
    pass


def berth_text(*arguments):
    """Return what a command that must succeed has printed."""
    sys.argv = ["berth", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        try:
            with redirect_stdout(output), redirect_stderr(errors):
                runpy.run_module("berth", run_name="__main__")
        except SystemExit as end:
            if end.code:
                errors.seek(0)
                raise CommandError(f"{' '.join(sys.argv)} exited {end.code}: {errors.read().strip()}") from None
        output.seek(0)
        return output.read()


def berth_json(command, *arguments):
    """Return a command's JSON. A stream, which has a value a line, gives a list."""
    text = berth_text(*command.split(), "-o", "json", *arguments)
    is_stream = command in ("watch", "moves watch", "moves apply") and "--detach" not in arguments
    return [json.loads(line) for line in text.splitlines()] if is_stream else json.loads(text)
