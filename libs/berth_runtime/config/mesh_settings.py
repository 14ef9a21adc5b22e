"""The part of a mesh's configuration that its joined agents are given."""

import json
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from berth_core.errors import InputError
from berth_core.plugins.registry import BUILTIN
from berth_runtime.config.schema import Config

# Lists of what is given, so that a new key stays with the scheduler until it is added here. An older agent skips a key
# that it does not find here, so add only what it can safely do without.
_PLUGIN_KEYS = ("plugins", "sampling_plugins", "binding_plugins", "plugins_config")
_POOL_KEYS = ("name", *_PLUGIN_KEYS)
_KEYS = ("pools", "default_pool", "reservation_seconds", *_PLUGIN_KEYS)


def write(config: Config) -> str:
    document = _given(config.model_dump(mode="json", by_alias=True, exclude_unset=True, include=set(_KEYS)))
    # The settings of a plugin that only the scheduler runs may hold its secrets.
    at_agents = set(BUILTIN)
    for each in (config, *map(config.for_pool, config.pool_names)):
        at_agents |= {entry.name for _, entries in (*each.sampling_plugins, *each.binding_plugins) for entry in entries}
    for part in (document, *document.get("pools", ())):
        if part.get("pluginsConfig"):
            part["pluginsConfig"] = [entry for entry in part["pluginsConfig"] if entry["name"] in at_agents]
    return json.dumps(document, sort_keys=True)


def read(own: Config, text: str) -> Config:
    try:
        mesh = Config.model_validate(_given(json.loads(text)))
    except ValidationError as error:
        # Such as a new extension point, without which the agent would place jobs against the mesh's rules.
        place = ".".join(map(str, error.errors()[0]["loc"])) or "pools"
        raise InputError(f"this agent does not understand the mesh's setting {place}. Upgrade the agent.") from None
    except (ValueError, TypeError, AttributeError):
        raise InputError("this agent cannot read the mesh's settings. Upgrade the agent.") from None
    return own.model_copy(update={key: getattr(mesh, key) for key in _KEYS})


def given_by_mesh(own: Config) -> list[str]:
    """Return the keys of an agent's own file that have no effect once it has joined."""
    return [to_camel(key) for key in _KEYS if key in own.model_fields_set]


def _given(document: dict[str, Any]) -> dict[str, Any]:
    def only(part: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: value for key, value in part.items() if key in map(to_camel, keys)}

    given = only(document, _KEYS)
    if "pools" in given:
        given["pools"] = [only(pool, _POOL_KEYS) for pool in given["pools"]]
    return given
