"""The ordered record of changes, and the feed that follows it."""
