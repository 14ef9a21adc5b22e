SUPERSEDED = "a later agent has acted for this cluster; stop this one, or restart it to take over"


class InputError(ValueError):
    """Something that a person wrote cannot be used. The message names the cause and the remedy."""


class UnavailableError(Exception):
    """Something that Berth depends on did not answer. It is safe to try again."""
