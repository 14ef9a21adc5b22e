"""The client's side of the records."""
