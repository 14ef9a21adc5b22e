"""The calls that read the records which outlast jobs."""
