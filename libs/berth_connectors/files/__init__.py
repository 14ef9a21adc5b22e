"""Brings a run its files from the store, and takes its results there."""
