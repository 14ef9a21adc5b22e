class InputError(ValueError):
    """Something that a person wrote cannot be used. The message names the cause and the remedy."""
