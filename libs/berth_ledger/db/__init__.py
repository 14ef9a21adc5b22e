"""Connections, SQL dialects and the schema."""
