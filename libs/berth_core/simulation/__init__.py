"""Runs the scheduler forward on a simulated clock."""
