"""Asks the connector whether its cluster takes a shape at all, whatever the node."""

from collections.abc import Callable
from typing import NamedTuple

from berth_connectors.interface import Connector
from berth_core.model import Shape, decode_shape


class Admission(NamedTuple):
    shape: Shape  # As the cluster would run it.
    objection: str = ""  # Why the cluster turns it away, if it does.


Admit = Callable[[bytes], Admission]


def admit(connector: Connector, encoded: bytes) -> Admission:
    shape = decode_shape(encoded)
    admitted = connector.admit(shape)
    return Admission(shape, admitted) if isinstance(admitted, str) else Admission(admitted)
