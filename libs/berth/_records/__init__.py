"""The messages of the records that outlast jobs."""
