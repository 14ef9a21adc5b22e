from berth_core.framework.interface import Plugin
from berth_core.plugins.battery_level import BatteryLevel
from berth_core.plugins.geo_location import GeoLocation
from berth_core.plugins.host_constraints import HostConstraints
from berth_core.plugins.host_fitness import HostFitness
from berth_core.plugins.host_ports import NodePorts
from berth_core.plugins.least_recently_used import LeastRecentlyUsedNode
from berth_core.plugins.least_stranded import LeastStranded
from berth_core.plugins.node_affinity import NodeAffinity
from berth_core.plugins.node_health import NodeHealth, RecentlyUnbound
from berth_core.plugins.pod_affinity import InterPodAffinity
from berth_core.plugins.pool_and_abilities import NodeAbilities, NodePool
from berth_core.plugins.priority_sort import PrioritySort
from berth_core.plugins.resources_fit import ResourcesFit
from berth_core.plugins.sampling_strategies import RandomNodes, RemoteNodesSampler, RoundRobinNodes
from berth_core.plugins.scarce_nodes import ScarceNodes
from berth_core.plugins.taints import NodeUnschedulable, TaintToleration
from berth_core.plugins.topology_spread import PodTopologySpread
from berth_core.plugins.volume_affinity import VolumeAffinity

# These run at the agent whatever the configuration lists, since a job's hard rules are never ignored.
# An explanation counts a node under the first that rejects it.
REQUIRED_FILTERS: list[type[Plugin]] = [
    NodePool,
    NodeAbilities,
    NodeAffinity,
    VolumeAffinity,
    GeoLocation,
    BatteryLevel,
    NodeHealth,
    RecentlyUnbound,
    NodeUnschedulable,
    TaintToleration,
    NodePorts,
    InterPodAffinity,
    PodTopologySpread,
    HostConstraints,
]
STRATEGIES: dict[str, type[Plugin]] = {"random": RandomNodes, "round-robin": RoundRobinNodes}
_OPTIONAL: list[type[Plugin]] = [
    LeastStranded,
    ScarceNodes,
    ResourcesFit,
    HostFitness,
    LeastRecentlyUsedNode,
    PrioritySort,
    RemoteNodesSampler,
]
BUILTIN = STRATEGIES | {plugin.__name__: plugin for plugin in REQUIRED_FILTERS + _OPTIONAL}
