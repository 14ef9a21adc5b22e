"""The files that an operator writes or is given."""

import base64
import contextlib
import tempfile
import zlib
from pathlib import Path
from unittest import mock

from berth_connectors.kubernetes.client import credentials
from berth_core.errors import InputError
from berth_core.moves.ordering.move_file import doubts, read_move_file, read_moves_for_plan
from berth_runtime.config import loader, mesh_settings
from berth_runtime.config.interoperator import read_entries
from berth_runtime.config.schema import Config
from berth_runtime.rpc.join_tokens import JoinToken, read_join_token
from berth_submit.state_file import read_state_file
from tests.fuzz.target import accepted, examples, in_the_manual, target

_CONFIG = "libs/berth_runtime/config/*.py"
_KEYS = "|".join(field.alias for field in Config.model_fields.values())
_PLAN = {
    "kind": "SFPlan",
    "metadata": {"name": "small"},
    "spec": {"id": "1", "templates": [{"action": "clusterSelector", "content": "zone={{ .labels.zone }}"}]},
}
_KUBECONFIG = """
current-context: a
contexts: [{name: a, context: {cluster: a, user: a, namespace: jobs}}]
clusters: [{name: a, cluster: {server: "https://127.0.0.1:1", certificate-authority: ca.pem}}]
users: [{name: a, user: {token: t, tokenFile: token, as: b, as-groups: [c], as-user-extra: {d: [e]}}}]
"""


@contextlib.contextmanager
def _saved(data):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        yield Path(file.name)


def _load_config(data, documents=b""):
    """Whatever files it lists as documents, only one of the target's own is read."""
    with (
        _saved(data) as file,
        _saved(documents) as listed,
        mock.patch.object(loader, "read_entries", lambda _, kubeconfigs: read_entries(listed, kubeconfigs)),
    ):
        return loader.load_config(file)


@target([*examples("berth.yaml"), *in_the_manual(f"({_KEYS}):")], _CONFIG, is_document=True)
def configuration(data):
    config = _load_config(data)
    with accepted():
        assert mesh_settings.read(Config(), mesh_settings.write(config)).pool_names == config.pool_names


@target(
    [
        _PLAN,
        {"kind": "List", "items": [_PLAN]},
        {"kind": "SFCluster", "metadata": {"name": "a", "labels": {"zone": "a"}}, "spec": {"secretRef": "a"}},
    ],
    "libs/berth_runtime/config/interoperator.py",
    is_document=True,
)
def plans(data):
    _load_config(b"{documents: [plans.yaml], kubeconfigs: {a: a.yaml}}", data)


@target(
    examples("teams.yaml"),
    "services/berth_submit/state_file.py",
    "libs/berth_core/queue/limit*.py",
    is_document=True,
)
def apply_files(data):
    read_state_file(data, "teams.yaml", ["default", "batch"])


@target(
    [*examples("moves.yaml"), *in_the_manual("moves:\n +- ")],
    "libs/berth_core/moves/ordering/move_file.py",
    is_document=True,
)
def move_files(data):
    list(doubts(*read_move_file(data, "moves.yaml")))
    with contextlib.suppress(InputError):
        read_moves_for_plan(data, "moves.yaml")


@target([_KUBECONFIG], "libs/berth_connectors/kubernetes/client/kubeconfig.py", is_document=True)
def kubeconfigs(data):
    """It stops short of the Kubernetes library, which would run the file's plugins."""
    with _saved(data) as file, mock.patch.object(credentials, "_load_context"):
        credentials._load(file, None)


@target(
    [JoinToken("edge", "secret").encode(), JoinToken("edge", "s").encode().encode("utf-16"), '["a", "b", "c", "d"]'],
    "libs/berth_runtime/rpc/join_tokens.py",
)
def join_tokens(data):
    """A list is packed first, to get past the checksum."""
    if data.startswith(b"["):
        data = b"berth-cluster." + base64.urlsafe_b64encode(zlib.compress(data))
    with _saved(data) as file:
        token = read_join_token(file)
    with accepted(), _saved(token.encode().encode()) as file:
        assert read_join_token(file) == token
    assert all(isinstance(each.encode(), bytes) for each in (token.name, token.secret, token.server_name))
