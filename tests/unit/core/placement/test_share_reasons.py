"""What a job with a part of a GPU is told where no GPU is shared."""

from msgspec.structs import replace

from berth_core.model import GPU, GPU_SHARE, Ability, Rules
from berth_core.placement.diagnosis import diagnose, merge, remedy, summarise
from berth_core.placement.older_agents import too_old
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape

SHARE = make_shape(Rules("main", needs=(Ability.GPU_SHARES,)), **{GPU_SHARE: 250})
NO_GPUS = replace(make_node("plain", cpu=4), abilities=frozenset([Ability.GPU_SHARES]))


def reasons(*nodes):
    view = make_cache(list(nodes)).view(0)
    return diagnose(REAL_FILTERS.rejections(SHARE, view), view).counts


def test_a_cluster_that_does_not_share_names_its_setting_even_beside_nodes_without_gpus():
    counts = merge(reasons(NO_GPUS, replace(make_node("whole", **{GPU: 8}), abilities=frozenset())))
    assert "1 does not share GPUs" in summarise(counts)
    assert "gpuShareNamespace" in remedy(SHARE, counts)


def test_an_older_agent_is_the_remedy_only_where_there_is_one():
    assert "upgrade that agent" in remedy(SHARE, merge([*reasons(NO_GPUS), too_old(1, SHARE.rules.needs)]))
    assert "0.25 of one GPU on one node, and no node that it may use has any" in remedy(SHARE, reasons(NO_GPUS))
