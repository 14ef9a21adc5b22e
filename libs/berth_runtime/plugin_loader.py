"""Makes the plugins that a configuration names, built in or installed under the entry point group `berth.plugins`."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar, cast

from berth_core.error_text import nearest
from berth_core.errors import InputError
from berth_core.framework.interface import (
    Filter,
    Plugin,
    PreFilter,
    PreScore,
    Reserve,
    RoomScore,
    SampleNodes,
    SamplingStrategy,
    Score,
    Sort,
)
from berth_core.placement.pipeline import Pipeline, Weighted
from berth_core.plugins.registry import BUILTIN, REQUIRED_FILTERS, STRATEGIES
from berth_runtime.config.schema import Config, NodePlugins, PluginEntry
from berth_runtime.config.vela import VELA_PLUGINS

P = TypeVar("P", bound=Plugin)
T = TypeVar("T")
_GROUP = "berth.plugins"
_AGAINST_STRANDING = ("LeastStranded", "ScarceNodes")


class Plugins:
    """One process's plugins. A plugin that serves several extension points is one object."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = {entry.name: json.dumps(entry.config, sort_keys=True) for entry in config.plugins_config}
        self._made: dict[tuple[str, str], Plugin] = {}

    def sort(self) -> Sort:
        return self._get(self._config.plugins.sort.name, Sort, "plugins.sort")

    def sample_nodes(self) -> SampleNodes:
        return self._get(self._config.plugins.sample_nodes.name, SampleNodes, "plugins.sampleNodes")

    def decision(self) -> Pipeline:
        return self._pipeline(self._config.plugins, "plugins", [])

    def reserve(self) -> list[Reserve]:
        return self._list(self._config.plugins.reserve, Reserve, "plugins.reserve")

    def sampling(self, *, offers: bool = False) -> Pipeline:
        """Settings for ResourcesFit put that in the default's place. Without them, a cluster of `offers` bin-packs."""
        points = self._config.sampling_plugins
        room = "ResourcesFit" if "ResourcesFit" in self._settings else "HostFitness" if offers else ""
        if room and "score" not in points.model_fields_set:
            score = [PluginEntry(name=room), *(each for each in points.score if each.name not in _AGAINST_STRANDING)]
            points = points.model_copy(update={"score": score})
        return self._pipeline(points, "samplingPlugins", self._required())

    def strategies(self) -> dict[str, SamplingStrategy]:
        names = [*STRATEGIES, *(entry.name for entry in self._config.sampling_plugins.sampling_strategies)]
        return {name: self._get(name, SamplingStrategy, "samplingPlugins.samplingStrategies") for name in names}

    def check_conflicts(self) -> Pipeline:
        listed = self._list(self._config.binding_plugins.check_conflicts, Filter, "bindingPlugins.checkConflicts")
        return Pipeline(filters=_once([*self._required(), *listed]))

    def room_scorer(self, name: str, weight: float, settings: str) -> Weighted[RoomScore]:
        """Return the plugin that an agent has named in its sample."""
        return Weighted(
            self._get(name, RoomScore, "an agent's samplingPlugins.score", settings), weight, name, settings
        )

    def check(self) -> None:
        for make in (self.sort, self.sample_nodes, self.decision, self.reserve, self.sampling, self.check_conflicts):
            make()
        for name in self._settings:
            self._get(name, Plugin, "pluginsConfig")
        if self._config.sampling_strategy not in (known := self.strategies()):
            raise InputError(
                f'samplingStrategy is "{self._config.sampling_strategy}". Use one of {", ".join(known)}, '
                "or list your own in samplingPlugins.samplingStrategies."
            )

    def _required(self) -> list[Filter]:
        return [self._get(plugin.__name__, Filter, "") for plugin in REQUIRED_FILTERS]

    def _pipeline(self, points: NodePlugins, key: str, required: Sequence[Filter]) -> Pipeline:
        scores, room_scorers = [], []
        for entry in points.score:
            if isinstance(self._get(entry.name, Plugin, f"{key}.score"), RoomScore):
                room_scorers.append(self.room_scorer(entry.name, entry.weight, self._settings.get(entry.name, "{}")))
            else:
                scores.append(Weighted(self._get(entry.name, Score, f"{key}.score"), entry.weight, entry.name))
        return Pipeline(
            self._list(points.pre_filter, PreFilter, f"{key}.preFilter"),
            _once([*required, *self._list(points.filter, Filter, f"{key}.filter")]),
            self._list(points.pre_score, PreScore, f"{key}.preScore"),
            scores,
            room_scorers,
        )

    def _list(self, entries: Sequence[PluginEntry], kind: Callable[..., P], key: str) -> list[P]:
        return [self._get(entry.name, kind, key) for entry in entries]

    def _get(self, name: str, kind: Callable[..., P], key: str, settings: str | None = None) -> P:
        settings = settings or self._settings.get(name, "{}")
        plugin = self._made.get((name, settings))
        if plugin is None:
            plugin_class = _find(name, key)
            try:
                plugin = self._made[name, settings] = plugin_class(json.loads(settings))
            except (ValueError, TypeError) as error:
                raise InputError(
                    f'the plugin "{name}" cannot start: {error}. Check its entry in pluginsConfig.'
                ) from None
        if not isinstance(plugin, cast(type, kind)):
            raise InputError(f'{key} names "{name}", which is not a {kind.__name__} plugin. Remove it from there.')
        return cast(P, plugin)


class PerPool(Generic[T]):
    """Something made from each pool's plugins. No two pools share one, since plugins learn from the jobs."""

    def __init__(self, config: Config, make: Callable[[Plugins], T]) -> None:
        self._own = {name: make(Plugins(config.for_pool(name))) for name in config.pool_names}
        self._for_others = make(Plugins(config))  # A remote agent's configuration need not list the pools.

    def __getitem__(self, pool: str) -> T:
        return self._own.get(pool, self._for_others)


def check_plugins(config: Config) -> None:
    """Raise InputError unless every plugin that the configuration names can be made."""
    Plugins(config).check()
    for pool in config.pool_names:
        if (own := config.for_pool(pool)) is not config:
            try:
                Plugins(own).check()
            except InputError as error:
                raise InputError(f'in the pool "{pool}", {error}') from None


def may_read_labels(config: Config) -> bool:
    """Say whether shapes reach a plugin that is not built in. A sort plugin gets each job's own shape anyway."""
    entries = [config.plugins.sample_nodes, *config.plugins.reserve, *config.binding_plugins.check_conflicts]
    for points in (config.plugins, config.sampling_plugins):
        entries += [*points.pre_filter, *points.filter, *points.pre_score, *points.score]
    return any(entry.name not in BUILTIN for entry in entries)


def _once(filters: Iterable[Filter]) -> list[Filter]:
    return list({id(plugin): plugin for plugin in filters}.values())


def _find(name: str, key: str) -> type[Plugin]:
    if name in BUILTIN:
        return BUILTIN[name]
    from importlib.metadata import entry_points

    installed = entry_points(group=_GROUP)
    if name not in installed.names:
        known = sorted([*BUILTIN, *installed.names])
        close = VELA_PLUGINS.get(name) or nearest(name, known)
        hint = f'Did you mean "{close}"?' if close else f"Install it, or use one of: {', '.join(known)}."
        raise InputError(f'{key} names the unknown plugin "{name}". {hint}')
    try:
        found = installed[name].load()
    except Exception as error:
        raise InputError(f'the plugin "{name}" cannot be imported: {error!r}. Mend or reinstall its package.') from None
    if not (isinstance(found, type) and issubclass(found, Plugin)):
        raise InputError(f'the entry point "{name}" must name a subclass of one of the classes in berth.plugins.')
    return found
