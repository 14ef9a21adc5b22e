"""Turns job files into templates."""
