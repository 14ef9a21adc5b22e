"""The store: uploads, results and checkpoints."""
