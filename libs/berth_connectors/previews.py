"""What the agent needs of a cluster whose admission may change a pod, and with it the nodes that suit the pod."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Self

from msgspec.structs import replace

from berth_connectors.interface import Connector
from berth_core.model import Shape, Toleration

# It covers every taint. No job has it, since Exists may not have a value.
ANY_TAINT = Toleration(operator="Exists", value="trial")


class Objection(str):
    """Why `Connector.admit` turns a shape away, with what would let it in."""

    remedy: str

    def __new__(cls, cause: str, remedy: str) -> Self:
        objection = super().__new__(cls, cause)
        objection.remedy = remedy
        return objection


def tolerating_all(shape: Shape) -> Shape:
    return replace(shape, rules=replace(shape.rules, tolerations=(*shape.rules.tolerations, ANY_TAINT)))


class PreviewingConnector(Connector):
    """All of these take shapes as they were before `admit`. What is learned is told by `admission_changed`."""

    @abstractmethod
    def expect(self, shape: Shape) -> Shape | str:
        """Like `admit`, which errs towards letting a job try, but the best guess at what its pod will be."""

    @abstractmethod
    def is_in_doubt(self, shape: Shape) -> bool:
        """Say whether admission might yet open nodes to a shape."""

    @abstractmethod
    def look_into(self, shape: Shape, *, behind_taints: bool) -> None:
        """Begin to settle the doubt about a shape that has no room, or has some only behind taints."""

    @abstractmethod
    async def preview(self, shapes: Iterable[Shape], seconds: float) -> set[Shape]:
        """Find out what to expect of these, and return those for which the time was too short."""
