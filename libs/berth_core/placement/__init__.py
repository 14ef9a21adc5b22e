"""Samples nodes, decides between them, and reserves room."""
