"""Carries a run's files into its pod and out of it, through two small containers beside the job's own."""
