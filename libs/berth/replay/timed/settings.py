"""The settings on which a simulation cannot act."""

from pydantic.alias_generators import to_camel

from berth_runtime.config.schema import Config

_HONOURED = {
    *("pools", "default_pool", "default_requests", "cluster_strategy"),
    *("nodes_to_sample_bp", "sampling_strategy", "commit_candidate_nodes"),
    *("plugins", "sampling_plugins", "binding_plugins", "plugins_config"),
}


def settings_without_effect(config: Config) -> list[str]:
    keys = sorted(map(to_camel, config.model_fields_set - _HONOURED))
    plugins = config.for_pool(config.default_pool_name).plugins
    keys += (f"plugins.{to_camel(key)}" for key in ("sample_nodes", "reserve") if key in plugins.model_fields_set)
    notes = [f"a timed replay does not act on {', '.join(keys)}."] if keys else []
    if any(pool.preemption for pool in config.pools):
        notes.append("preemption has no effect, since it goes by shares, and a replay's users have none.")
    if len(config.pools) > 1:
        notes.append(f'every job goes to the default pool, "{config.default_pool_name}".')
    return notes
