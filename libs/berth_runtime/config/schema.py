"""The configuration file's schema. Keys are camelCase in the file; docs/reference/configuration.md explains each."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from berth_core.lifecycle.time_limits import TimeLimits
from berth_runtime.config.autoscaling import Autoscaling
from berth_runtime.config.base import (
    Address,
    Addresses,
    FilePath,
    Name,
    Namespace,
    ObjectName,
    Origin,
    PageUrl,
    Section,
    Text,
)
from berth_runtime.config.capacity import CapacitySettings, ScaleUp
from berth_runtime.config.host_rules import HostRuleSettings
from berth_runtime.config.presets import SelectionSettings
from berth_runtime.config.runner import PortRange, RunnerSettings, parse_port_range
from berth_runtime.config.sign_in import Membership, Oidc
from berth_runtime.config.store import StoreSettings


class PluginEntry(Section):
    name: str
    weight: float = Field(default=1, gt=0)


class PluginSettings(Section):
    name: str
    config: dict[str, Any] = {}


PluginRef = Annotated[PluginEntry, BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)]


class NodePlugins(Section):
    pre_filter: list[PluginRef] = []
    filter: list[PluginRef] = []
    pre_score: list[PluginRef] = []
    score: list[PluginRef] = []


class SchedulerPlugins(NodePlugins):
    sort: PluginRef = PluginEntry(name="PrioritySort")
    sample_nodes: PluginRef = PluginEntry(name="RemoteNodesSampler")
    reserve: list[PluginRef] = []


class SamplingPlugins(NodePlugins):
    sampling_strategies: list[PluginRef] = []
    score: list[PluginRef] = [
        *(PluginEntry(name=name) for name in ("LeastStranded", "ScarceNodes")),
        *(PluginEntry(name=name) for name in ("NodeAffinity", "TaintToleration", "GeoLocation")),
        *(PluginEntry(name=name, weight=2) for name in ("InterPodAffinity", "PodTopologySpread")),
        PluginEntry(name="HostConstraints", weight=50 / 35),  # The matching round's ratio of soft score to fitness.
    ]


class BindingPlugins(Section):
    check_conflicts: list[PluginRef] = []


class ClusterSettings(CapacitySettings):
    # Each connector's class declares here what the services may ask of it, since most of them import no connector.
    takes_offers: ClassVar[bool] = False  # Its nodes are hosts whose workers join, and offer their resources.

    name: Name
    labels: dict[str, Text] = {}
    pool: Name | None = None
    allow_exec: bool = True

    def scale_up(self) -> ScaleUp | None:
        """How far the cluster's own autoscaler adds nodes for unbound pods, if it does."""
        return None


class LocalCluster(ClusterSettings, RunnerSettings):
    connector: Literal["local"]
    # Quantities that replace or add to what is found on the machine.
    capacity: dict[str, Annotated[str, BeforeValidator(str)]] = {}
    node_labels: dict[str, Text] = {}
    ports: PortRange = "31000-31999"

    @property
    def port_range(self) -> range:
        return parse_port_range(self.ports)


class SimulatedCluster(ClusterSettings):
    connector: Literal["simulated"]
    nodes: FilePath


class HostsCluster(ClusterSettings):
    takes_offers: ClassVar[bool] = True

    connector: Literal["hosts"]
    worker_listen: Address | None = None  # Left out, a port on loopback that the agent picks and keeps.
    worker_token_file: FilePath | None = None  # Left out, a token that the agent makes.
    allow_worker_token: bool = True  # If not, only invited hosts join.
    lease_offer_expiry_secs: float = Field(default=120, ge=1)
    max_offers_to_reject: int = Field(default=4, ge=0)
    reject_all_expired_offers: bool = False
    forget_idle_host_seconds: float = Field(default=300, gt=0)


class KubernetesAccount(Section):
    namespace: Namespace
    service_account: ObjectName | None = None


class KubernetesCluster(ClusterSettings):
    connector: Literal["kubernetes"]
    kubeconfig: FilePath | None = None
    context: Text | None = None
    # For users who are not listed. Left out, it is the context's; an explicit null keeps such users out.
    namespace: Namespace | None = None
    service_account: ObjectName | None = None
    users: dict[Text, KubernetesAccount] = {}
    allow_host_access: bool = False
    allowed_service_accounts: list[ObjectName] = []
    scheduling_deadline_seconds: float = Field(default=120, gt=0)
    growth_pause_seconds: float = Field(default=300, gt=0)
    files_image: Text = "docker.io/library/busybox:1.37.0"
    gpu_share_namespace: Namespace | None = None  # Of the reservation pods. Left out, the cluster shares no GPU.
    log_limit_bytes: int = Field(default=16 * 2**20, ge=1)

    def scale_up(self) -> ScaleUp | None:
        if not self.total_capacity and not self.worker_groups:
            return None
        return ScaleUp(self.total(), self.groups(), self.growth_pause_seconds)

    @property
    def admits_unlisted_users(self) -> bool:
        return self.namespace is not None or "namespace" not in self.model_fields_set

    @model_validator(mode="after")
    def _check_mapping(self) -> Self:
        if not self.admits_unlisted_users and not self.users:
            raise ValueError("with namespace null and no users, nobody could run a job; set one of them")
        if not self.admits_unlisted_users and self.service_account:
            raise ValueError("serviceAccount has no effect while namespace is null; set it for each entry of users")
        return self


AnyCluster = Annotated[
    LocalCluster | SimulatedCluster | KubernetesCluster | HostsCluster, Field(discriminator="connector")
]

# The names of the connectors that take offers, for those who know only what a cluster reports or a file says.
OFFER_CONNECTORS: tuple[str, ...] = tuple(
    name
    for kind in get_args(get_args(AnyCluster)[0])
    if kind.takes_offers
    for name in get_args(kind.model_fields["connector"].annotation)
)


class RemoteCluster(Section):
    address: Address


class Preemption(Section):
    interval_seconds: float = Field(default=30, gt=0)
    safe_dru_threshold: float = Field(default=1, ge=0)
    min_dru_diff: float = Field(default=0.5, ge=0)
    max_preemption: int = Field(default=64, ge=1)
    min_run_seconds: float = Field(default=0, ge=0, lt=2**31)


class Pool(HostRuleSettings):
    name: Name
    purpose: str = ""
    dru_mode: Literal["default", "gpu"] = "default"
    usage_half_life_seconds: float | None = Field(default=None, gt=0)
    keep_room_after_seconds: float = Field(default=300, gt=0)
    default_time_limit_seconds: int | None = Field(default=None, ge=1, lt=2**31)
    max_time_limit_seconds: int | None = Field(default=None, ge=1, lt=2**31)
    preemption: Preemption | None = None
    # Each replaces the key of the same name at the top of the file.
    plugins: SchedulerPlugins | None = None
    sampling_plugins: SamplingPlugins | None = None
    binding_plugins: BindingPlugins | None = None
    plugins_config: list[PluginSettings] | None = None

    @property
    def time_limits(self) -> TimeLimits:
        return TimeLimits(self.default_time_limit_seconds or 0, self.max_time_limit_seconds or 0)

    @model_validator(mode="after")
    def _check_time_limits(self) -> Self:
        default, greatest = self.time_limits
        if default > greatest > 0:
            raise ValueError(
                f"defaultTimeLimitSeconds is {default:,}, which is over the maxTimeLimitSeconds of {greatest:,}; "
                "lower the first, or raise the second"
            )
        return self


class Services(Section):
    """Where the services reach one another. `berth up` fills this in."""

    submit: Addresses = ["127.0.0.1:7443"]
    sampler: Addresses = ["127.0.0.1:7445"]
    decision: Addresses = ["127.0.0.1:7446"]
    commit: Addresses = ["127.0.0.1:7447"]
    rebalancer: Addresses = ["127.0.0.1:7449"]  # Expected only if this is set. With [], `berth up` starts none.
    console: Addresses = ["127.0.0.1:7480"]  # Likewise.
    agents: dict[Name, Address] = {}
    gateway_listen: Address | None = None  # Left out, each Submit takes a free port.


class Tls(Section):
    """A service's files from `berth certs`, or their like."""

    ca: FilePath
    cert: FilePath
    key: FilePath
    # What Submit shows to users, if not the certificate above.
    public_cert: FilePath | None = None
    public_key: FilePath | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.public_cert is None) != (self.public_key is None):
            raise ValueError("publicCert and publicKey go together; set both or neither")
        return self


class Limits(Section):
    calls_per_second_per_user: float = Field(default=1000, gt=0)
    streams_per_user: int = Field(default=1000, ge=1)
    unfinished_jobs_per_user: int = Field(default=2_000_000, ge=1)
    unfinished_jobs: int = Field(default=5_000_000, ge=1)


class Retention(Section):
    job_seconds: float = Field(default=14 * 86_400, gt=0)
    event_seconds: float = Field(default=86_400, gt=0)


class Config(SelectionSettings):
    clusters: list[AnyCluster] = []
    remote_clusters: dict[Name, RemoteCluster] = {}
    default_cluster: bool = True  # With neither of those, `berth up` makes its machine a cluster.
    pools: list[Pool] = []
    default_pool: Name | None = None
    autoscaling: Autoscaling | None = None

    percentage_of_clusters_to_sample: int | None = Field(default=None, ge=1, le=100)
    nodes_to_sample_bp: int | None = Field(default=None, ge=1, le=10_000)
    sampling_strategy: str = "random"
    commit_candidate_nodes: int = Field(default=3, ge=1, le=16)
    plugins: SchedulerPlugins = SchedulerPlugins()
    sampling_plugins: SamplingPlugins = SamplingPlugins()
    binding_plugins: BindingPlugins = BindingPlugins()
    plugins_config: list[PluginSettings] = []

    reservation_seconds: float = Field(default=30, gt=0)
    agent_timeout_seconds: float = Field(default=20, gt=0)
    move_deadline_seconds: float = Field(default=600, gt=0)
    traced_jobs_per_second: float = Field(default=20, ge=0)
    jaeger_url: PageUrl | None = None  # Of its pages, as users reach them.
    console_url: Origin | None = None

    state_dir: FilePath | None = None
    services: Services = Services()
    ledger: str | None = Field(default=None, repr=False)  # A PostgreSQL URL, which may hold a password.
    store: StoreSettings = StoreSettings()
    tls: Tls | None = None
    allow_unencrypted_off_loopback: bool = False
    oidc: Oidc | None = None
    teams: dict[Name, Membership] = {}
    administrators: Membership = Membership()
    limits: Limits = Limits()
    retention: Retention = Retention()

    @property
    def loopback_only(self) -> bool:
        return self.tls is None and not self.allow_unencrypted_off_loopback

    @property
    def all_pools(self) -> list[Pool]:
        return self.pools or [Pool(name="default")]

    @property
    def pool_names(self) -> list[str]:
        return [pool.name for pool in self.all_pools]

    @property
    def time_limits(self) -> dict[str, TimeLimits]:
        """Those of the pools that have any."""
        return {pool.name: pool.time_limits for pool in self.pools if any(pool.time_limits)}

    def for_pool(self, name: str) -> "Config":
        """Return the configuration with a pool's own plugins in force: this very object if it has none."""
        pool = next((pool for pool in self.pools if pool.name == name), None)
        keys = ("plugins", "sampling_plugins", "binding_plugins", "plugins_config")
        own = {key: value for key in keys if (value := getattr(pool, key, None)) is not None}
        return self.model_copy(update=own) if own else self

    def for_joined_agents(self) -> str:
        """Return, as JSON, the pools and plugin settings that an agent reads, and nothing else."""
        from berth_runtime.config import mesh_settings

        return mesh_settings.write(self)

    def with_mesh_settings(self, settings: str) -> "Config":
        """Return an agent's configuration with those of `for_joined_agents` in place of its own."""
        from berth_runtime.config import mesh_settings

        return mesh_settings.read(self, settings)

    def trace_url(self, trace_id: str) -> str:
        return f"{self.jaeger_url}/trace/{trace_id}" if self.jaeger_url and trace_id else ""

    @property
    def default_pool_name(self) -> str:
        return self.default_pool or "default"

    @property
    def agent_addresses(self) -> dict[str, str]:
        """Every cluster that the scheduler serves, by name."""
        here = {cluster.name: self.services.agents.get(cluster.name, "127.0.0.1:7444") for cluster in self.clusters}
        return here | {name: remote.address for name, remote in self.remote_clusters.items()}

    @model_validator(mode="after")
    def _check_sign_in(self) -> Self:
        if self.oidc is None and (self.teams or self.administrators.groups or self.administrators.people):
            raise ValueError("teams and administrators are for people who sign in; add oidc, or remove them")
        return self

    @model_validator(mode="after")
    def _check_names(self, info: ValidationInfo) -> Self:
        for kind, names in (
            ("cluster", [*(cluster.name for cluster in self.clusters), *self.remote_clusters]),
            ("pool", self.pool_names),
            ("pluginsConfig entry", [entry.name for entry in self.plugins_config]),
        ):
            if repeated := {name for name in names if names.count(name) > 1}:
                raise ValueError(f'the {kind} "{min(repeated)}" is defined twice; remove or rename one')
        for rule in self.autoscaling.rules if self.autoscaling else ():
            rule.check_names(self.agent_addresses, self.pool_names)
        pools = ", ".join(self.pool_names)
        if self.default_pool_name not in self.pool_names:
            raise ValueError(
                f'the default pool "{self.default_pool_name}" does not exist; set defaultPool to one of: {pools}'
            )
        for cluster in () if (info.context or {}).get("joined") else self.clusters:
            if cluster.pool and cluster.pool not in self.pool_names:
                raise ValueError(
                    f'cluster "{cluster.name}" names the unknown pool "{cluster.pool}"; use one of: {pools}'
                )
        return self
