import json

import pytest

from berth_core.errors import InputError
from berth_runtime.config.schema import Config

MESH = Config.model_validate(
    {
        "ledger": "postgresql://berth:secret@db/berth",
        "remoteClusters": {"secret": {"address": "127.0.0.1:1"}},
        "defaultPool": "gpu",
        "pools": [{"name": "gpu", "purpose": "secret", "bindingPlugins": {"checkConflicts": ["AtAgents"]}}],
        "plugins": {"reserve": ["Billing"]},
        "samplingPlugins": {"filter": ["BatteryLevel"]},
        "pluginsConfig": [{"name": "Billing", "config": {"key": "secret"}}, {"name": "AtAgents", "config": {"n": 1}}],
    }
)


def test_a_joined_agent_gets_the_settings_that_it_reads_and_no_others():
    own = Config.model_validate({"clusters": [{"name": "edge", "connector": "local"}], "reservationSeconds": 1})
    joined = own.with_mesh_settings(MESH.for_joined_agents())

    assert "secret" not in MESH.for_joined_agents()
    assert (joined.clusters, joined.default_pool_name, joined.reservation_seconds) == (own.clusters, "gpu", 30)
    assert joined.for_pool("gpu").binding_plugins == MESH.for_pool("gpu").binding_plugins
    assert [(each.name, each.config) for each in joined.plugins_config] == [("AtAgents", {"n": 1})]
    assert joined.sampling_plugins.model_fields_set == {"filter"}  # A default score depends on the connector.


def test_a_newer_meshs_key_is_skipped_unless_it_would_change_which_plugins_run():
    newer = {"newer": 1, "ledger": "postgresql://db", "pools": [{"name": "default", "newer": 1}]}
    joined = Config().with_mesh_settings(json.dumps(newer))
    assert (joined.pool_names, joined.ledger) == (["default"], None)
    with pytest.raises(InputError, match=r"samplingPlugins\.newer\. Upgrade the agent"):
        Config().with_mesh_settings(json.dumps({"samplingPlugins": {"newer": ["Plugin"]}}))
