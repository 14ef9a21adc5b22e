"""Measures what runs use: for the record of each, and for `berth top`."""
