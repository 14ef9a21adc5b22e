"""Benchmarks of clusters whose agents dial out."""
