"""Runs further commands inside a running job."""
