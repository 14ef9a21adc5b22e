"""Validates submitted jobs and stores them."""
