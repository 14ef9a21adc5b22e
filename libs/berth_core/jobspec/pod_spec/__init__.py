"""Reads and checks the parts of a Pod's spec."""
