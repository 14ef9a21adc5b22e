"""Picks the best nodes for each job."""
