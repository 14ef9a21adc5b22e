"""What `berth replay` is made of. Internal: only the command is public."""
