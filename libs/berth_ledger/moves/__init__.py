"""Plans of moves, and their execution."""
