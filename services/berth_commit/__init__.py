"""Carries out the two-phase commit, and records what agents report."""
