"""The form in which each name of the public surface is described."""


def entry(within="", *, required=False, accepts=None, limits=None, **fixed):
    """`within` is the name that this one belongs to.

    What it `accepts` may grow, and None is anything. Its `limits` may rise. All other facts are `fixed`.
    """
    return {"within": within, "required": required, "accepts": accepts, "limits": limits or {}, "fixed": fixed}
