"""Commands for plans of moves."""
