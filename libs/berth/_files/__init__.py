"""Uploads and downloads, for both clients. They load this only when a job uses files."""
