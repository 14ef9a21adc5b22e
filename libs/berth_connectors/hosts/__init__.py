"""The `hosts` connector: plain machines whose workers dial in and offer their room."""
