"""Turns job files into templates. `manifest` reads a file, `pod` one Pod, and `requests` also serves foreign pods."""
