"""`berth worker`: offers a host to the agent of a hosts cluster, and runs what it is sent."""
