"""The ClusterAgent, through which the other services sample one cluster and run jobs on it."""
