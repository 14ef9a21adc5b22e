"""Jobs, their runs and their groups."""
