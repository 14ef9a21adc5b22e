"""The benchmarks of shared GPUs, by the method of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023)."""
