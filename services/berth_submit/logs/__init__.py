"""Keeps finished runs' logs in the store, and reads logs from there or from their agents."""
