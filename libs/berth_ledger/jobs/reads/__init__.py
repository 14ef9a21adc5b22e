"""Reads jobs and runs back. Nothing here writes."""
