from tests.fuzz.target import TARGETS
from tests.fuzz.targets import archives, jobs, operating, phrases, tables, wire

__all__ = ["TARGETS", "archives", "jobs", "operating", "phrases", "tables", "wire"]
