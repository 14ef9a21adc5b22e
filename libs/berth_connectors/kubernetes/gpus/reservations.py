"""Knows which reservation pod holds each shared GPU, and for which runs. It goes by the pods alone."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Set

from berth_connectors.interface import ClusterEvents, GpuUse, Launch, Refusal, Resident
from berth_connectors.kubernetes.client import objects
from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.gpus.reservation_pod import how_it_was_lost, is_reservation, reservation_name
from berth_connectors.kubernetes.gpus.sharer_pod import share_of, slot_of
from berth_connectors.kubernetes.runs.run import Run
from berth_core.model import GPU, PODS, Phase, Rules, Shape

_LEAVING = Shape(((GPU, 1), (PODS, 1)), Rules(terminating=True))


class Reservation:
    def __init__(self, node: str, slot: int) -> None:
        self.node = node
        self.slot = slot
        self.namespace = self.name = self.uid = ""  # Empty until its pod exists.
        self.pod: Pod | None = None  # As last seen. A sharer can be found first.
        self.sharers: dict[str, Run] = {}  # By UID, until the agent is told of their ends.
        self.joining: set[str] = set()  # The keys of the launches whose pods are being created.
        self.making: asyncio.Task[Refusal | None] | None = None
        self.device = ""
        self.loss = ""  # Why it serves no sharer any more.
        self.may_be_bound = False
        self.is_resident = False
        self.released = asyncio.Event()  # Its pod has ended or gone, so the kubelet may give the device to another.
        self.is_deleted = False
        self.is_missed = False  # By a list, which may only be older than its pod.
        self.changed = asyncio.Event()

    @property
    def live_sharers(self) -> list[Run]:
        return [run for run in self.sharers.values() if run.ending is None]

    @property
    def is_wanted(self) -> bool:
        return bool(self.joining or self.live_sharers)

    def lose(self, how: str) -> None:
        self.loss = self.loss or how
        self.changed.set()


class Reservations:
    """The agent counts a device through its sharers. Only a pod that outlasts them is told to it, as a resident."""

    def __init__(self, events: ClusterEvents, cluster: str, tend: Callable[[Reservation], None]) -> None:
        self.by_uid: dict[str, Reservation] = {}
        self._events = events
        self._cluster = cluster
        self._tend = tend
        self._by_node: dict[str, list[Reservation]] = {}
        self._joined: dict[str, Reservation] = {}  # By a launch's key.
        self._shared: dict[str, Reservation] = {}  # By a run's UID.
        self._being_made: set[str] = set()  # Pod names.

    async def join(self, launch: Launch, make: Callable[[], Awaitable[Pod | Refusal]]) -> str | Refusal:
        """Return the mark that names a slot's reservation pod, which is made if need be. `leave` must follow."""
        of_slot = self._of_slot(launch.node, launch.gpu_slot)
        reservation = next((each for each in of_slot if each.is_wanted and not each.loss), None)
        if reservation is None:
            reservation = self._add(launch.node, launch.gpu_slot)
            reservation.making = asyncio.create_task(self._make(reservation, reservation_name(launch), make))
        reservation.joining.add(launch.key)
        self._joined[launch.key] = reservation
        refusal = await reservation.making if reservation.making else None
        return refusal or f"{reservation.namespace}/{reservation.name}/{reservation.uid}"

    def leave(self, launches: Iterable[Launch]) -> None:
        """Their runs have been seen, or were not created."""
        for launch in launches if self._joined else ():
            if reservation := self._joined.pop(launch.key, None):
                reservation.joining.remove(launch.key)
                self._account(reservation)

    def see_run(self, run: Run) -> None:
        """Take in a run that is new or has changed, before the agent hears of its end."""
        reservation = self._shared.get(run.uid)
        if reservation is None:
            mark = run.pod.metadata.annotations.get(objects.GPU_RESERVATION)
            if mark is None or mark.count("/") != 2 or run.status.phase >= Phase.ENDED:
                return
            namespace, name, uid = mark.split("/")
            reservation = self.by_uid.get(uid) or self._find(run.node, slot_of(run.pod), namespace, name, uid)
            reservation.sharers[run.uid], self._shared[run.uid] = run, reservation
        elif run.status.phase >= Phase.ENDED:
            del reservation.sharers[run.uid], self._shared[run.uid]
        self._account(reservation)

    def see_pod(self, pod: Pod, deleted: bool = False) -> bool:
        """Take in one state of a pod, and say whether it is a reservation pod."""
        metadata = pod.metadata
        reservation = self.by_uid.get(metadata.uid)
        if reservation is None:
            if not is_reservation(pod, self._cluster):
                return False
            if deleted or metadata.name in self._being_made:
                return True
            node = pod.spec.node_name or metadata.annotations.get(objects.NODE, "")
            reservation = self._find(node, slot_of(pod), metadata.namespace, metadata.name, metadata.uid)
        if pod.spec.node_name or not (reservation.pod and reservation.pod.spec.node_name):  # A list can be behind.
            reservation.pod = pod
        reservation.may_be_bound |= bool(pod.spec.node_name)
        if how := how_it_was_lost(pod):
            reservation.lose(how)
        if pod.is_terminal:
            reservation.released.set()
        if deleted or pod.is_as_good_as_deleted:
            self.note_deleted(reservation)
        self._account(reservation)
        return True

    def see_list(self, uids: Set[str]) -> None:
        """These were all the cluster's pods a moment ago."""
        for uid in self.by_uid.keys() - uids:
            self.by_uid[uid].is_missed = True
            self.by_uid[uid].changed.set()

    def note_deleted(self, reservation: Reservation) -> None:
        reservation.is_deleted = True
        reservation.released.set()
        reservation.lose("was deleted")
        self._account(reservation)

    def drop(self, reservation: Reservation) -> None:
        self.by_uid.pop(reservation.uid, None)
        self._by_node[reservation.node].remove(reservation)
        if not self._by_node[reservation.node]:
            del self._by_node[reservation.node]

    def gpus_of(self, node: str) -> list[GpuUse]:
        uses: dict[int, GpuUse] = {}  # By slot.
        for reservation in self._by_node.get(node, ()):
            for run in reservation.sharers.values():
                device, used, _ = uses.get(reservation.slot, GpuUse(""))
                device = run.pod.metadata.annotations.get(objects.GPU_DEVICE, device)
                uses[reservation.slot] = GpuUse(device, used + share_of(run.shape), shared=True)
        return [uses[slot] for slot in sorted(uses)]

    def is_next(self, reservation: Reservation) -> bool:
        """A slot counts as one device, so its earlier pod, and whoever still uses that one's device, must go first."""
        others = (each for each in self._of_slot(reservation.node, reservation.slot) if each is not reservation)
        return not any(each.may_be_bound and (each.live_sharers or not each.released.is_set()) for each in others)

    def left_by(self, run: Run) -> Reservation | None:
        """Return the reservation of an ending run, if nobody else wants it."""
        reservation = self._shared.get(run.uid)
        return reservation if reservation and not reservation.is_wanted else None

    async def _make(
        self, reservation: Reservation, name: str, make: Callable[[], Awaitable[Pod | Refusal]]
    ) -> Refusal | None:
        """A pod can exist despite a refusal. It is then found as a stray, and deleted."""
        self._being_made.add(name)
        try:
            made = await make()
            if isinstance(made, Refusal):
                return made
            self._name(reservation, made.metadata.namespace, name, made.metadata.uid)
            self.see_pod(made)
            return None
        finally:
            self._being_made.remove(name)
            if not reservation.uid:
                self.drop(reservation)

    def _of_slot(self, node: str, slot: int) -> list[Reservation]:
        return [each for each in self._by_node.get(node, ()) if each.slot == slot]

    def _add(self, node: str, slot: int) -> Reservation:
        self._by_node.setdefault(node, []).append(reservation := Reservation(node, slot))
        return reservation

    def _find(self, node: str, slot: int, namespace: str, name: str, uid: str) -> Reservation:
        reservation = self._add(node, slot)
        self._name(reservation, namespace, name, uid)
        return reservation

    def _name(self, reservation: Reservation, namespace: str, name: str, uid: str) -> None:
        reservation.namespace, reservation.name, reservation.uid = namespace, name, uid
        self.by_uid[uid] = reservation
        self._tend(reservation)

    def _account(self, reservation: Reservation) -> None:
        holds_device = reservation.may_be_bound and not reservation.released.is_set()
        is_resident = holds_device and not (reservation.sharers or reservation.joining)
        if is_resident and not reservation.is_resident:
            self._events.residents_changed([Resident(reservation.uid, reservation.node, _LEAVING)])
        elif reservation.is_resident and not is_resident:
            self._events.residents_removed([reservation.uid])
        reservation.is_resident = is_resident
        reservation.changed.set()
