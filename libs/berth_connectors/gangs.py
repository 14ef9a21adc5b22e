"""What every connector tells the members of a gang."""

from berth_connectors.interface import GangPlace

RANK, SIZE, ADDRESS = "BERTH_RANK", "BERTH_GANG_SIZE", "BERTH_GANG_ADDRESS"
HOST, PORT = "MASTER_ADDR", "MASTER_PORT"

FIXED_VARIABLES = (RANK, SIZE, ADDRESS)  # A pod that sets one is rejected.
DEFAULT_VARIABLES = (HOST, PORT)  # A pod's own values win.

# Below the ports that Linux gives to outgoing connections, one of which could take it before rank 0 listens.
GANG_PORTS = range(20_000, 30_000)


def address_variables(host: str, port: int) -> dict[str, str]:
    return {ADDRESS: f"[{host}]:{port}" if ":" in host else f"{host}:{port}", HOST: host, PORT: str(port)}


def gang_environment(place: GangPlace, host: str, port: int) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables that a member's pod may replace, and those that it may not."""
    values = {RANK: str(place.rank), SIZE: str(place.size)} | address_variables(host, port)
    return {name: values[name] for name in DEFAULT_VARIABLES}, {name: values[name] for name in FIXED_VARIABLES}
