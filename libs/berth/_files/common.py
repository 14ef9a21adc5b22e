"""What uploads and downloads share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from berth._errors import BerthError, InvalidRequestError
from berth._messages import with_escapes
from berth._types import Progress
from berth_core import errors

Call = Callable[[str, Any], Any]  # A method's name and its request give the response.


def counting(progress: Progress | None, total: int) -> Callable[[int], None] | None:
    """Turn the sizes of pieces into calls of `progress`."""
    if progress is None:
        return None
    done = 0

    def count(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    count(0)
    return count


@contextmanager
def client_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except BerthError as error:
        if error.reason == "UNIMPLEMENTED":
            error.args = (f"cannot {doing}: this mesh runs a release of Berth that has no store; upgrade it",)
        raise
    except errors.InputError as error:
        raise InvalidRequestError(with_escapes(f"cannot {doing}: {error}"), "UNUSABLE_FILES") from None
    except OSError as error:
        raise InvalidRequestError(with_escapes(f"cannot {doing}: {error.strerror}"), "UNUSABLE_FILES") from None
    except errors.UnavailableError as error:
        raise BerthError(with_escapes(f"cannot {doing}: {error}"), "DATA_LOSS") from None


def describe_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:,.1f}".removesuffix(".0") + f" {unit}"


def some_of(items: list[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")
