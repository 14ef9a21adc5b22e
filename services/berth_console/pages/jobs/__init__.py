"""The list of jobs, and what can be done to many at once."""
