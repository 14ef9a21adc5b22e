"""Which job goes next: fair share, limits, back-off and preemption."""
