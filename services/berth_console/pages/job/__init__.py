"""One job: its page, and its files."""
