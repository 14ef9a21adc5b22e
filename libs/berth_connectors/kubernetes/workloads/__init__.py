"""Pods that are not Berth's runs, but name Berth as their scheduler."""
