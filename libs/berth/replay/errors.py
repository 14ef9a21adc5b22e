class ReplayError(Exception):
    """A replay with good inputs could not be finished."""
