"""Choosing moves, and putting them in a safe order."""
