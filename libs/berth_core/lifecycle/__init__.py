"""The states of jobs and groups, and whether the end of a run leads to a retry."""
