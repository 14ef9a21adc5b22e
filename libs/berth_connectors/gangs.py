"""What every connector tells the members of a gang."""

from berth_connectors.interface import GangPlace

RANK, SIZE, ADDRESS = "BERTH_RANK", "BERTH_GANG_SIZE", "BERTH_GANG_ADDRESS"

FIXED_VARIABLES = (RANK, SIZE, ADDRESS)  # A pod that sets one is rejected.
# The rest are what PyTorch, torchrun (PET_) and JAX read. A pod's own values win.
RANK_DEFAULTS = ("RANK", "PET_NODE_RANK", "JAX_PROCESS_ID")
_SIZE_DEFAULTS = ("WORLD_SIZE", "PET_NNODES", "JAX_NUM_PROCESSES")

# Below the ports that Linux gives to outgoing connections, one of which could take it before rank 0 listens.
GANG_PORTS = range(20_000, 30_000)


def shared_variables(size: int, host: str, port: int) -> dict[str, str]:
    """Return the address, and the defaults that are the same for every member."""
    bracketed = f"[{host}]" if ":" in host else host
    return {
        **dict.fromkeys((ADDRESS, "JAX_COORDINATOR_ADDRESS"), f"{bracketed}:{port}"),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(port)),
        **dict.fromkeys(_SIZE_DEFAULTS, str(size)),
        "MASTER_ADDR": host,
        "PET_MASTER_ADDR": bracketed,
        "LOCAL_RANK": "0",  # A member's GPUs are numbered from 0, whichever it was given.
    }


def gang_environment(place: GangPlace, host: str, port: int) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables that a member's pod may replace, and those that it may not."""
    defaults = shared_variables(place.size, host, port) | dict.fromkeys(RANK_DEFAULTS, str(place.rank))
    fixed = {RANK: str(place.rank), SIZE: str(place.size), ADDRESS: defaults.pop(ADDRESS)}
    return defaults, fixed
