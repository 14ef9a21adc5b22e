import pytest

from berth_core.errors import InputError
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import OFFER_CONNECTORS, Config
from berth_runtime.plugin_loader import check_plugins


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "berth.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "berth.yaml")

    return load


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n", "{}"])
def test_an_empty_file_is_the_default(load, text):
    assert load(text) == Config()


def test_paths_start_from_the_files_folder(load, tmp_path):
    config = load("stateDir: state\nclusters: [{name: a, connector: simulated, nodes: n.csv}]")
    assert (config.state_dir, config.clusters[0].nodes) == (tmp_path / "state", tmp_path / "n.csv")


def test_a_file_from_windows_is_read(load):
    assert load("commitCandidateNodes: 2\r\n".encode("utf-16")).commit_candidate_nodes == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("comitCandidateNodes: 3", 'comitCandidateNodes: unknown key; did you mean "commitCandidateNodes"?'),
        ('"[key]": 1', "[key]: unknown key; "),
        ("default_pool: a", 'default_pool: unknown key; did you mean "defaultPool"?'),
        ("pools: [{name: default, zzz: 1}]", "pools[0].zzz: unknown key; the keys here are: "),
        ("clusters: [{name: a, context: prod}]", "clusters[0].connector: this key is required"),
        ("clusters: [{name: a, connector: simulated, node: n}]", '[0].node: unknown key; did you mean "nodes"?'),
        ("clusters: [{name: a, connector: local, lables: {}}]", '[0].lables: unknown key; did you mean "labels"?'),
        ("clusters: [{name: a, conector: local}]", 'clusters[0].conector: unknown key; did you mean "connector"?'),
        ("remoteClusters: {address: {adress: x}}", 'address.adress: unknown key; did you mean "address"?'),
        ("plugins: {score: [{name: A, wieght: 2}]}", 'plugins.score[0].wieght: unknown key; did you mean "weight"?'),
        ("clusters: [{name: a}]", "clusters[0].connector: this key is required"),
        ("clusters: [{name: a, connector: simulated}]", "clusters[0].nodes: this key is required"),
        ("clusters: [{name: a, connector: slurm}]", 'clusters[0].connector: "slurm" is unknown; use one of: local'),
        ("clusters: [{name: a b, connector: local}]", "clusters[0].name: expected up to 63 letters"),
        ("clusters: [local]", 'clusters[0]: expected a mapping of keys to values, not "local"'),
        ("clusters: {name: a}", "clusters: expected a list, not a mapping"),
        ("clusters:", "clusters: it is empty; give it a list, or remove it"),
        ("nodesToSampleBp: 4%", 'nodesToSampleBp: expected a whole number, not "4%"'),
        ("commitCandidateNodes: 0", "commitCandidateNodes: it should be greater than or equal to 1, not 0"),
        ("remoteClusters: {a: {address: nowhere}}", 'remoteClusters.a.address: "nowhere" is not an address'),
        ("defaultPool: gone", 'the default pool "gone" does not exist'),
        ("stateDir: ~no-such-user/x", 'starts with "~"'),
        ("- a", "expected a mapping of keys to values, not a list"),
        ("pools: []\n---\npools: []", "it has 2 documents"),
        ("pools: []\npools: []", "appears twice"),
        ("pools: [", "not valid YAML"),
    ],
)
def test_a_problem_names_the_file_and_the_key(load, tmp_path, text, expected):
    with pytest.raises(InputError) as caught:
        load(text)
    first_line = str(caught.value).splitlines()[0]
    assert first_line.startswith(str(tmp_path / "berth.yaml"))
    assert expected in first_line


VELA = """
schedulerName: polaris
submitPodListenOn: ["0.0.0.0:8080"]
nodesToSampleBp: 400
parallelNodeSamplers: 8
comitCandidateNodes: 3
pluginsConfig:
  - {name: RemoteNodesSampler, config: {samplingStrategy: random, percentageOfClustersToSample: 50}}
remoteClusters:
""" + "\n".join(f"  c{number}: {{baseUri: 'http://localhost:808{number}'}}" for number in range(10))


def test_each_key_of_a_vela_configuration_is_named_with_berths_own_in_one_message(load):
    with pytest.raises(InputError) as caught:
        load(VELA)
    found = dict(line.split(": ", 2)[1:] for line in str(caught.value).splitlines())
    expected = {
        "schedulerName": "remove it",
        "submitPodListenOn": "--listen",
        "parallelNodeSamplers": '"services.sampler"',
        **{f"remoteClusters.c{number}.baseUri": '"address"' for number in range(10)},
        "pluginsConfig[0].config.samplingStrategy": '"samplingStrategy" at the top',
        "pluginsConfig[0].config.percentageOfClustersToSample": '"percentageOfClustersToSample" at the top',
        "comitCandidateNodes": 'did you mean "commitCandidateNodes"?',
    }
    assert list(found) == list(expected)
    assert [key for key, words in expected.items() if words not in found[key]] == []


def test_a_vela_setting_is_named_in_a_file_with_no_other_problem(load):
    with pytest.raises(InputError, match="percentageOfClustersToSample: this key is Vela's"):
        load("pluginsConfig: [{name: RemoteNodesSampler, config: {percentageOfClustersToSample: 50}}]")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("RoundRobinSamplingStrategy", 'Did you mean "round-robin"?'),
        ("roundrobin", 'Did you mean "round-robin"?'),
        ("NodeName", "Install it, or use one of: "),
    ],
)
def test_an_unknown_plugin_gets_a_hint_only_if_berth_has_its_like(load, name, hint):
    with pytest.raises(InputError) as caught:
        check_plugins(load(f"samplingPlugins: {{samplingStrategies: [{name}]}}"))
    assert hint in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read the configuration .*gone\.yaml: No such file"):
        load_config(tmp_path / "gone.yaml")


@pytest.mark.parametrize(
    ("entry", "takes_offers", "scale_up"),
    [
        pytest.param("connector: hosts, totalCapacity: {cpu: 8}", True, None, id="hosts take offers"),
        pytest.param("connector: local, totalCapacity: {cpu: 8}", False, None, id="one machine cannot grow"),
        pytest.param("connector: kubernetes", False, None, id="Kubernetes with no stated size does not scale up"),
        pytest.param(
            "connector: kubernetes, totalCapacity: {cpu: 8}, growthPauseSeconds: 7",
            False,
            ({"cpu": 8000}, [], 7),
            id="Kubernetes scales up to its stated size",
        ),
    ],
)
def test_a_cluster_declares_what_its_connector_can_do(load, entry, takes_offers, scale_up):
    (cluster,) = load(f"clusters: [{{name: a, {entry}}}]").clusters
    assert (cluster.takes_offers, cluster.scale_up()) == (takes_offers, scale_up)
    assert (cluster.connector in OFFER_CONNECTORS) == takes_offers
