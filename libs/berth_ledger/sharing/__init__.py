"""Pools, limits, usage and holds."""
