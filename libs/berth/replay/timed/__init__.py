"""The timed replay: jobs arrive, run and end on a simulated clock."""
