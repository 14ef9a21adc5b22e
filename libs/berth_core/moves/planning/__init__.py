"""Chooses which work to move, and where to."""
