"""Real Kubernetes for tests and benchmarks: a control plane alone, or a whole cluster of one node."""
