"""A cluster that exists only in a node file and a journal."""
