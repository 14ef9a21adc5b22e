"""Deals faults from a seed. Each module but `dealer` and `turn` holds kinds of fault, and lists them in `KINDS`."""

from tests.faults.rig.nemesis.dealer import PREPARATIONS, SECONDS_APART, Nemesis, deck

__all__ = ["PREPARATIONS", "SECONDS_APART", "Nemesis", "deck"]
