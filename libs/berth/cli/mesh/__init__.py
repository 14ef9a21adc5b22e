"""Commands that start a mesh and look after it."""
