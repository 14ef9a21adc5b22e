"""Queues, shares, quotas and hours."""
