"""Checks for `berth doctor`."""
