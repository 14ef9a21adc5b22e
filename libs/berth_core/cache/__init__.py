"""An agent's picture of its cluster."""
