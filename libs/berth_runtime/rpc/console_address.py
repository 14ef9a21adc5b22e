"""Where the console may listen, and where people reach it."""

from berth_core.errors import InputError
from berth_runtime.config.schema import Config
from berth_runtime.rpc.addresses import is_loopback


def check_console_address(config: Config, listen: str, source: str) -> None:
    if is_loopback(listen):
        return
    if not config.console_url:
        raise InputError(
            f"{source}: {listen} is not a loopback address, so the console must know its name. "
            'Set "consoleUrl" to the address at which people reach it, such as https://berth.example.com:7480.'
        )
    if not (config.console_url.startswith("https:") or config.allow_unencrypted_off_loopback):
        raise InputError(
            f"{source}: {listen} is not a loopback address and consoleUrl is not https, so credentials would cross "
            'the network unencrypted. Make it https, with the "tls" section or behind a proxy, or, on a network that '
            'you trust, add "allowUnencryptedOffLoopback: true".'
        )


def console_url(config: Config) -> str:
    """Return "" if the configuration names no console."""
    listed = config.services.console if "console" in config.services.model_fields_set else []
    return config.console_url or next((f"http://{address}" for address in listed if is_loopback(address)), "")
