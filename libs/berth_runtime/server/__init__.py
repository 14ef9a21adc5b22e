"""Serves gRPC, health and metrics."""
