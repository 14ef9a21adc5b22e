"""Says why jobs wait: one job, or all those of a pool."""
