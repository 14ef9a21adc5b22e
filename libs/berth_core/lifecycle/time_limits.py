"""A pool's default and greatest time limit."""

from typing import NamedTuple

from berth_core.errors import InputError


class TimeLimits(NamedTuple):
    """In seconds. 0 is not set."""

    default: int = 0
    greatest: int = 0

    def for_job(self, stated: int, deadline: int = 0) -> int:
        """Return the time limit of a job that states this one, where 0 is none. Raise InputError if it is too long.

        A group's `deadline` says how long its members may need, so it takes the place of the default.
        """
        if self.greatest and stated > self.greatest:
            raise InputError(f"the time limit of {stated:,} s is over the greatest of {self.greatest:,} s")
        if stated or not any(self):
            return stated
        wanted = deadline or self.default or self.greatest
        return min(wanted, self.greatest or wanted)
