"""The Rebalancer: carries out the plans of moves that have been applied."""
