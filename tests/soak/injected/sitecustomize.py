"""Shortens, from outside, the fixed periods and caps that a soak would not reach in its hour."""

import functools
import gc
import sys
from importlib.machinery import PathFinder

# By module, the new value of each of its names.
_SHORTENED = {
    "berth_ledger.files.chunks": {"PROMISE_SECONDS": 60.0},
    "berth_connectors.local.outputs": {"KEPT_OUTPUTS": 10},
    "berth_connectors.files.chunk_cache": {"ChunkCache.__init__.__defaults__": (2**19,)},
    "berth_connectors.simulated.journal": {"ROTATE_BYTES": 2**16},
    "berth_core.placement.pipeline": {"_CACHE_BYTES": 2**20},
    "berth_submit.intake.validation": {"_MAX_CACHED_TEMPLATES": 256},
    "berth_ledger.jobs.templates": {"_CACHE_BYTES": 2**17},
    "berth_runtime.server.rate_limits": {"_FEW_USERS": 16},
}
_MOST_MEMOISED = 256


class _Shortener:
    """Acts as a module is imported, so that no process loads more than it would."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _SHORTENED:
            return None
        spec = PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_shorten(module):
            execute(module)
            for dotted, value in _SHORTENED[name].items():
                owner, (*parents, last) = module, dotted.split(".")
                for parent in parents:
                    owner = getattr(owner, parent)
                getattr(owner, last)  # A name that has gone must not pass unnoticed.
                setattr(owner, last, value)

        spec.loader.exec_module = execute_and_shorten
        return spec


def _small_lru_cache(maxsize=128, typed=False, *, make=functools.lru_cache):
    return make(min(maxsize, _MOST_MEMOISED) if isinstance(maxsize, int) else maxsize, typed)


sys.meta_path.insert(0, _Shortener)
functools.lru_cache = _small_lru_cache
# Berth collects garbage so rarely that an idle agent's would pile up for most of the hour, and look like a leak.
gc.set_threshold = lambda *_: None
