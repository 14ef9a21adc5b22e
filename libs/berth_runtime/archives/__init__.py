"""Files as chunks that are named by their digests: the form in which they travel and are stored."""
