"""Pods that name Berth as their scheduler."""
