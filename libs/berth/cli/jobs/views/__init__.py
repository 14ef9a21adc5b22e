"""Jobs, groups and their output, as people read them."""
