"""The only door to one cluster."""
