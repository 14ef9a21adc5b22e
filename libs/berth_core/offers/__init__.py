"""Hosts' offers of room, and the matching of tasks to them."""
