"""Berth's Python client."""
