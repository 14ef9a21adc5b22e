"""The public calls, which any copy of Submit answers."""
