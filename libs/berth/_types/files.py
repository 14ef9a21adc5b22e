"""Jobs' files in the store."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Download:
    paths: tuple[Path, ...]  # The files and links, also those that were there already.
    size: int
    missing: Mapping[int, str]  # By index, why members of a group have no results.
    warnings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class JobFiles:
    id: str  # A job's or a group's.
    name: str
    ended: bool
    size: int  # What several jobs share counts for each.


@dataclass(frozen=True, kw_only=True)
class StoreUsage:
    used: int
    quota: int
    jobs: tuple[JobFiles, ...]  # Up to 1,000, the largest first.
