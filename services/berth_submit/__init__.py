"""The public API, and the owner of each pool's queue."""
