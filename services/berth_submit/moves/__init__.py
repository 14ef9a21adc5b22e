"""Makes plans of moves, and serves the calls about them. The Rebalancer carries them out."""
