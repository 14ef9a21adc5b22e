"""Scales groups of plain hosts. Imported only if the configuration has rules."""
