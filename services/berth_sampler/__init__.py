"""Chooses clusters and gathers their samples."""
