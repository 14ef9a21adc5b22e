"""Nodes that a cluster's own autoscaler could add."""
