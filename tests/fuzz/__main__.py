"""Fuzzes Berth's parsers with atheris, one after another."""

import argparse
import contextlib
import io
import os
import re
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import atheris
import psutil

_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = [path.name for top in ("libs", "services") for path in (_ROOT / top).iterdir() if path.name != "berth_api"]
atheris.enabled_hooks.add("str")
with contextlib.redirect_stderr(io.StringIO()), atheris.instrument_imports(include=_PACKAGES):  # It names each module.
    from tests.fuzz.mutation import ODD_TEXTS, TreeMutator, literals
    from tests.fuzz.targets import TARGETS

# For one input. The time is CPU time, of code that its instruments slow several times over.
_MOST_SECONDS = 5
_MOST_BYTES = 2**30
_LONGEST_INPUT = 8192


class Hang(BaseException):
    """No parser catches this."""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=30, help="CPU time for each target (default: 30)")
    parser.add_argument("--folder", type=Path, default=_ROOT / ".fuzz", help="for inputs and logs (default: .fuzz)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in TARGETS]:
        parser.error(f"there is no target {unknown[0]}; use any of {', '.join(TARGETS)}")
    failed = [name for name in options.names or TARGETS if not run(name, options.folder / name, options.seconds)]
    if failed:
        sys.exit(f"There are findings in {', '.join(failed)}.")


def run(name, folder, seconds):
    """libFuzzer never returns, so each target gets a fork."""
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    if not (child := os.fork()):
        os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
        fuzz(name, folder, seconds)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    edges = re.findall(r"(?:INITED|NEW|REDUCE|pulse) +cov: (\d+)", (folder / "log").read_text(errors="replace"))
    if edges:
        print(f"  edges covered: {edges[0]} at the start, {edges[-1]} at the end", flush=True)
    if status:
        print(f"  see {folder / 'log'}", flush=True)
    return status == 0


def mutate_bytes(data, max_size):
    """atheris replaces `Mutate` when fuzzing starts, so it is looked up late."""
    return atheris.Mutate(data, max_size)


def fuzz(name, folder, seconds):
    target, findings, runs, accepted = TARGETS[name], set(), 0, 0

    def hang(*_):
        raise Hang(f"one input took over {_MOST_SECONDS} s")

    def try_one(data):
        nonlocal runs, accepted
        runs += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
            if target.accepts(data):
                accepted += 1
                mutator.accepted.append(data)
        except (Exception, Hang) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (kind := f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}") not in findings:
                findings.add(kind)
                (folder / kind).write_bytes(data)
                traceback.print_exc()
                print(f"{name}: {error!r:.200}, from {folder / kind}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if (spent := time.process_time()) > seconds:
            print(f"{name}: {runs:,} inputs in {spent:.0f} s, {accepted:,} accepted, {len(findings)} findings")
            sys.stdout.flush()
            os._exit(bool(findings))

    words = literals(target.sources)
    entries = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in (*words, *ODD_TEXTS) if word)
    (folder / "dictionary").write_text("".join(f'"{entry}"\n' for entry in entries))
    for number, seed in enumerate(target.seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    flags = {
        "dict": folder / "dictionary",
        "artifact_prefix": f"{folder}/",
        "max_len": _LONGEST_INPUT,
        "timeout": 120,  # For a wait, or a loop in C, which the timer cannot end.
    }
    signal.signal(signal.SIGPROF, hang)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _MOST_BYTES,) * 2)
    mutator = TreeMutator(target.seeds, words, mutate_bytes)
    arguments = [name, str(folder / "corpus"), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, try_one, **({"custom_mutator": mutator} if target.is_document else {}))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
