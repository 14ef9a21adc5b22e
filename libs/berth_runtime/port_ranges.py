"""Where Berth picks the ports that nobody named.

A port is picked some time before it is bound, and is free again while its service restarts. So no range overlaps
another, or the ports of gangs, of jobs or of outgoing connections.
"""

SERVICE_PORTS = range(10_000, 15_000)
WORKER_LISTEN_PORTS = range(15_000, 20_000)
