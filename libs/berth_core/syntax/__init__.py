"""Turns text into values: documents, tables, quantities, labels and selectors."""
