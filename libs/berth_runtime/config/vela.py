"""Finds what only a configuration of the Vela scheduler has, and says what Berth has in its place."""

from collections.abc import Iterator

Location = tuple[int | str, ...]

VELA_PLUGINS = {"RandomSamplingStrategy": "random", "RoundRobinSamplingStrategy": "round-robin"}  # Berth's names.

_BATCHES = "an agent takes jobs in batches, so remove it"
_NO_CACHE_SETTINGS = "an agent follows each change of its nodes, so remove it"
_AT_THE_TOP = {
    "schedulerName": "Berth's scheduler has no name, so remove it",
    "submitPodListenOn": 'Berth\'s is the option --listen of "berth up" or "berth serve submit"',
    "operatingMode": 'list the clusters under "clusters" or "remoteClusters", be it one or many, and remove it',
    "parallelNodeSamplers": 'start more copies with "berth serve sampler", and list them in "services.sampler"',
    "parallelDecisionPipelines": 'start more copies with "berth serve decision", and list them in "services.decision"',
    "incomingPodsBufferSize": 'Berth\'s is "limits.unfinishedJobs", as the queue is stored',
    "listenOn": 'Berth\'s is the option --listen of "berth serve agent"',
    "nodesCacheUpdateIntervalMs": _NO_CACHE_SETTINGS,
    "nodesCacheUpdateQueueSize": _NO_CACHE_SETTINGS,
    "parallelSamplingPipelines": _BATCHES,
    "parallelBindingPipelines": _BATCHES,
    "cutoffBeforeCommit": 'to place jobs and start nothing, use a cluster with "connector: simulated"',
}
_OF_A_CLUSTER = {"baseUri": 'Berth\'s is "address", with the HOST:PORT of a Berth agent'}
_OF_THE_SAMPLER = {
    "samplingStrategy": 'Berth\'s is "samplingStrategy" at the top of the file',
    "percentageOfClustersToSample": 'Berth\'s is "percentageOfClustersToSample" at the top of the file',
    "maxConcurrentRequestsPerInstance": "a Sampler asks each cluster about many jobs in one call, so remove it",
}


def vela_keys(document: object) -> Iterator[tuple[Location, str]]:
    """Yield the place of each such key, and its remedy."""
    if not isinstance(document, dict):
        return
    yield from _among(document, _AT_THE_TOP)
    if isinstance(clusters := document.get("remoteClusters"), dict):
        for name, cluster in clusters.items():
            yield from _among(cluster, _OF_A_CLUSTER, "remoteClusters", name)
    if isinstance(entries := document.get("pluginsConfig"), list):
        for index, entry in enumerate(entries):
            if isinstance(entry, dict) and entry.get("name") == "RemoteNodesSampler":
                yield from _among(entry.get("config"), _OF_THE_SAMPLER, "pluginsConfig", index, "config")


def _among(section: object, remedies: dict[str, str], *place: int | str) -> Iterator[tuple[Location, str]]:
    if isinstance(section, dict):
        yield from (((*place, key), remedies[key]) for key in section if key in remedies)
