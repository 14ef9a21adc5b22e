"""The agent's adapters to each kind of cluster."""
