"""Berth's autoscaler for plain hosts."""
