"""Commands for clusters, nodes and hosts."""
