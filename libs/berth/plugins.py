"""The public interface for writing plugins."""

from berth_core.framework.interface import (
    Candidate,
    Filter,
    Plugin,
    PreFilter,
    PreScore,
    QueuedJob,
    Rejection,
    Reserve,
    RoomScore,
    SampleNodes,
    SamplingStrategy,
    Score,
    Sort,
)
from berth_core.framework.node_table import Column, Floats, Ints, Mask, Nodes
from berth_core.model import Node, Rules, Shape, Taint

__all__ = [
    "Candidate",
    "Column",
    "Filter",
    "Floats",
    "Ints",
    "Mask",
    "Node",
    "Nodes",
    "Plugin",
    "PreFilter",
    "PreScore",
    "QueuedJob",
    "Rejection",
    "Reserve",
    "RoomScore",
    "Rules",
    "SampleNodes",
    "SamplingStrategy",
    "Score",
    "Shape",
    "Sort",
    "Taint",
]
