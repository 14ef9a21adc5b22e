import pytest

from berth_core.model import VOLUME_CLAIM, NodeTerm, Requirement, Rules
from berth_core.plugins.volume_affinity import VolumeAffinity
from tests.support.core import make_cache, make_node, make_shape

ZONES = {"in": "a", "out": "b", "unlabelled": None, "(new b #1)": "b", "(new any #1)": None}


@pytest.mark.parametrize(("namespace", "rejected"), [("lab", [[False, True, True, True, False]]), ("other", [])])
def test_a_volume_rules_out_other_zones_but_not_a_new_node_whose_zone_is_unstated(namespace, rejected):
    cache = make_cache([make_node(name, {"zone": zone} if zone else {}, cpu=1) for name, zone in ZONES.items()])
    cache.volumes = {("lab", "data"): (NodeTerm((Requirement("zone", "In", ("a",)),)),)}
    shape = make_shape(Rules("main", namespace=namespace, prerequisites=((VOLUME_CLAIM, "data"),)), cpu=1)
    assert [each[0].tolist() for each in VolumeAffinity({}).filter(shape, cache.actual(0))] == rejected
