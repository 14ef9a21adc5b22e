"""Turns job files into templates. `manifest` reads a file, `pod` one Pod, and `residents` a cluster's own pods."""
