"""Clusters and nodes, straight from their agents."""

import asyncio
import functools
from collections.abc import Iterable, Set
from typing import TYPE_CHECKING

import grpc

from berth_api.v1 import submit_pb2 as pb
from berth_api.v1.attempt_pb2 import ClusterSummary
from berth_api.v1.cluster_agent_pb2 import DescribeClusterRequest, DescribeClusterResponse
from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceStub
from berth_api.v1.fleet_pb2 import Cluster, Node
from berth_api.v1.status_pb2 import GetStatusRequest
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_core.errors import NotFoundError
from berth_ledger import clusters
from berth_ledger.db.database import Ledger
from berth_runtime.errors import describe
from berth_runtime.rpc.channels import with_retries
from berth_runtime.service import Service
from berth_submit.log_relay import LogRelays
from berth_submit.reply_size import fitting
from berth_submit.views import page_size

if TYPE_CHECKING:
    from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceAsyncStub

_ANSWER_SECONDS = 4.0
_MOST_MAPPED = 500
_MOST_SILENT = 10_000


class Agents:
    """Submit's calls to agents, for names that a user gave."""

    def __init__(self, service: Service) -> None:
        self._channels = service.agents
        self.log_relays = LogRelays()

    @property
    def clusters(self) -> Set[str]:
        return self._channels.clusters

    def channel(self, cluster: str, *, for_logs: bool = False) -> grpc.aio.Channel:
        if (channel := self._channels.channel(cluster, for_logs=for_logs)) is None:
            message = f'there is no cluster "{cluster[:80]}". "berth clusters" shows the names.'
            raise NotFoundError("NO_SUCH_CLUSTER", message)
        return channel

    def stub(self, cluster: str) -> "ClusterAgentServiceAsyncStub":
        return ClusterAgentServiceStub(self.channel(cluster))

    def stub_for_logs(self, cluster: str) -> "ClusterAgentServiceAsyncStub":
        return ClusterAgentServiceStub(self.channel(cluster, for_logs=True))

    async def require(self, cluster: str, node: str) -> None:
        """Refuse a name that is surely wrong. A node of a silent cluster gets the benefit of the doubt."""
        agent = self.stub(cluster)
        if not node:
            return
        try:
            answer = await agent.DescribeCluster(DescribeClusterRequest(node=node), timeout=_ANSWER_SECONDS)
        except grpc.aio.AioRpcError:
            return
        if not answer.nodes:
            message = f'cluster "{cluster}" has no node "{node}". "berth nodes" shows the names.'
            raise NotFoundError("NO_SUCH_NODE", message)

    async def answers(self, cluster: str) -> bool:
        """Say whether logs can be read. Unlike the other calls, this waits a little for an agent that restarts."""
        stub = StatusServiceStub(self.channel(cluster, for_logs=True))
        ask = functools.partial(stub.GetStatus, GetStatusRequest(), timeout=_ANSWER_SECONDS, wait_for_ready=True)
        try:
            await with_retries(ask, _ANSWER_SECONDS)  # A joined agent's return ends the call that waited for it.
        except grpc.aio.AioRpcError:
            return False
        return True

    async def cluster(self, name: str) -> Cluster:
        return (await self.describe(name, DescribeClusterRequest())).summary.cluster

    async def silent_nodes(self, name: str) -> tuple[Cluster, dict[str, str]]:
        """Return a cluster, and the problem of each silent node that has runs."""
        answer = await self.describe(name, DescribeClusterRequest(only_silent=True, node_limit=_MOST_SILENT))
        return answer.summary.cluster, {node.name: node.problem for node in answer.nodes if node.problem}

    async def describe(self, name: str, question: DescribeClusterRequest) -> DescribeClusterResponse:
        """For a cluster that gives no answer, return one that is not ready and says why."""
        problem = "it is no longer in the configuration"
        if name in self.clusters:
            try:
                answer = await self.stub(name).DescribeCluster(question, timeout=_ANSWER_SECONDS)
                if answer.summary.cluster.name == name:
                    return answer
                problem = f'the agent at its address serves the cluster "{answer.summary.cluster.name[:80]}"'
            except grpc.aio.AioRpcError as error:
                problem = f"out of contact ({describe(error)})"
        return DescribeClusterResponse(summary=ClusterSummary(cluster=Cluster(name=name, message=problem)))

    async def list_clusters(self, request: pb.ListClustersRequest, ledger: Ledger) -> pb.ListClustersResponse:
        later = [name for name in sorted(self.clusters) if name > request.page_token]
        names = later[: page_size(request.page_size)]
        found = await asyncio.gather(*map(self.cluster, names))
        # An agent that is silent or not accepted has no word on these, and "no runs" would invite removing it.
        if doubtful := [cluster for cluster in found if not cluster.ready]:
            counts, cordoned = await ledger.read(lambda each: (clusters.count_open_runs(each), clusters.cordoned(each)))
            for cluster in doubtful:
                cluster.run_count = max(cluster.run_count, counts.get(cluster.name, 0))
                cluster.cordoned = cluster.name in cordoned
        page = fitting(found)
        following = names[len(page) - 1] if len(later) > len(page) else ""
        return pb.ListClustersResponse(clusters=page, next_page_token=following)

    async def list_nodes(self, request: pb.ListNodesRequest) -> pb.ListNodesResponse:
        first, _, after = request.page_token.partition("/")
        response = pb.ListNodesResponse()
        for name in [request.cluster] if request.cluster else [name for name in sorted(self.clusters) if name >= first]:
            room = page_size(request.page_size) - len(response.nodes)
            question = DescribeClusterRequest(
                node_limit=room + 1, after_node=after if name == first else "", brief=request.brief
            )
            if request.node:
                if request.node <= question.after_node:
                    continue
                question.node = request.node
            try:
                nodes = (await self.stub(name).DescribeCluster(question, timeout=_ANSWER_SECONDS)).nodes
            except grpc.aio.AioRpcError:
                response.unreachable_clusters.append(name)
                continue
            if any(node.cluster != name or node.name <= question.after_node for node in nodes):
                response.unreachable_clusters.append(name)  # They would pass for another's, or never end.
                continue
            if nodes and not nodes[0].HasField("stranded_gpus"):
                _complete(nodes, request.brief)
            page = fitting(nodes[:room], response.ByteSize())
            response.nodes.extend(page)
            if len(nodes) > len(page):
                response.next_page_token = f"{name}/{page[-1].name if page else ''}"
                break
        return response

    async def map_cluster(self, request: pb.MapClusterRequest) -> pb.MapClusterResponse:
        self.channel(request.cluster)  # Refuses a wrong name.
        request.filter.limit = min(request.filter.limit, _MOST_MAPPED)
        answer = await self.describe(request.cluster, DescribeClusterRequest(map_filter=request.filter))
        drawn = answer.map if answer.HasField("map") else None
        return pb.MapClusterResponse(map=drawn, nodes=fitting(answer.nodes, answer.map.ByteSize()))


def _complete(nodes: Iterable[Node], brief: bool) -> None:
    """Do what an older agent does not."""
    for node in nodes:
        node.free.update({name: max(amount - node.used.get(name, 0), 0) for name, amount in node.capacity.items()})
        if brief:
            node.ClearField("labels")
            node.ClearField("gpus")
