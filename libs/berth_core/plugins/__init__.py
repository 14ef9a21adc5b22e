"""The plugins that ship with Berth."""
