"""Starts, follows and stops runs, and keeps their results and logs."""
