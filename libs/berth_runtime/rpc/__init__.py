"""Reaches other services, and tells which to trust."""
