"""The scheduler's end of the tunnels of agents that dial out."""
