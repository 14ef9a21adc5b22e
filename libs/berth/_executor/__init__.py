"""`berth.Executor`: Python calls as jobs."""
