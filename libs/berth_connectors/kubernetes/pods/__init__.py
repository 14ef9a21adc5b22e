"""Builds and writes Berth's pods."""
