"""What a kind of fault is, and what it is given when its turn comes."""

import random
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

LONG_SECONDS = 6.5  # Outlasts a lease.
DRAIN_SECONDS = 45
START_SECONDS = 60
SECONDS_APART = 0.65


@dataclass(frozen=True)
class Kind:
    copies: int  # In a deck. Starting a process costs CPU, and stopping everything starves the run: those are rare.
    deal: Callable  # Takes a Turn, heals what it broke, and returns its target's name if it took effect.
    lacks: Callable = lambda postgres: ""  # Says what a run lacks for it, which leaves it out of the deck.


@dataclass
class Turn:
    fleet: object
    traffic: object
    dice: random.Random
    seconds: float  # How long the fault should last.
    busy: set  # What the faults under way have taken.
    evidence: dict = field(default_factory=dict)  # Lists for the history, also of faults that came to nothing.
    notes: dict = field(default_factory=dict)  # Saved with the fault, for the checker.

    def is_free(self, *things):
        return self.busy.isdisjoint(things)

    @contextmanager
    def using(self, *things):
        self.busy.update(things)
        try:
            yield
        finally:
            self.busy.difference_update(things)

    def pick(self, members):
        """Return one that serves and that no other fault has taken, or None."""
        members = [member for member in members if member.serving and self.is_free(member)]
        return self.dice.choice(members) if members else None
