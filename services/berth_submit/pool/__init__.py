"""A pool's scheduler, which runs in the copy of Submit that holds the pool's lease."""
