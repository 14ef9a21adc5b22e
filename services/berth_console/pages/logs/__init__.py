"""A job's log: following it, searching it and downloading it."""
