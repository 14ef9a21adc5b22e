"""New settings for jobs that are stored already."""
