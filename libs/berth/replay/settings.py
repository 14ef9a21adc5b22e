"""The scheduler's settings that a replay takes from a configuration file."""

from pathlib import Path

from pydantic.alias_generators import to_camel

from berth_core.errors import InputError
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import check_plugins

_SET_BY_THE_REPLAY = ("clusters", "remote_clusters", "state_dir", "services", "ledger", "store", "tls")


def read_settings(path: Path | None) -> dict[str, object]:
    return read_config(path).model_dump(mode="json", by_alias=True, exclude_unset=True)


def read_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    config = load_config(path)
    if refused := [to_camel(key) for key in _SET_BY_THE_REPLAY if key in config.model_fields_set]:
        raise InputError(
            f"{path}: a replay cannot honour {', '.join(refused)}, because it starts a mesh of its own on the nodes "
            "of --nodes. Give it a copy of the file that has only the scheduler's settings."
        )
    try:
        check_plugins(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return config
