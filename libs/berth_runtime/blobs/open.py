from berth_runtime.blobs.folder import FolderBlobs
from berth_runtime.blobs.interface import Blobs
from berth_runtime.config.schema import Config
from berth_runtime.state_dir import StateDir


def open_blobs(config: Config, state: StateDir) -> Blobs:
    """Touches neither disk nor network, so that a store which is out of order stops no service. It needs no closing."""
    if config.store.bucket:
        from berth_runtime.blobs.bucket import BucketBlobs

        return BucketBlobs(config.store)
    return FolderBlobs(config.store.folder or state.store, config.store.keep_free)
