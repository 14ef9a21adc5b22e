"""Creates inert pods, and reads the cluster's answers as refusals."""

import asyncio
import functools
import logging
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from berth_connectors.interface import Launch, Refusal, RefusalKind, RunTemplate
from berth_connectors.kubernetes.client.api import MERGE_PATCH, WRITE_SECONDS, Api, NoAnswerError, NotSentError, Reply
from berth_connectors.kubernetes.client.objects import Pod, decode_pod, pod_path
from berth_connectors.kubernetes.client.rights import EXEC_REMEDY, missing_exec_right
from berth_connectors.kubernetes.gpus.reservation_pod import reservation_body, reservation_name
from berth_connectors.kubernetes.gpus.reservations import Reservations
from berth_connectors.kubernetes.gpus.sharer_pod import share_of
from berth_connectors.kubernetes.pods import added_containers, edits
from berth_connectors.kubernetes.pods.admission import Admission, Evidence, needs_exec
from berth_connectors.kubernetes.pods.gang_pods import map_names
from berth_connectors.kubernetes.pods.pod_builder import PodBuilder, pod_name
from berth_connectors.kubernetes.pods.pod_writes import delete_pod, log_removal
from berth_connectors.previews import ANY_TAINT, Objection
from berth_core.errors import InputError, UnavailableError
from berth_core.model import GPU, NO_SLOT, Ability, Shape
from berth_runtime.config.schema import KubernetesCluster

log = logging.getLogger(__name__)

# Counted from the start of the batch. A prompt server adds its grace to the first. A Reserve call times out at 20 s.
_SEND_SECONDS, _SETTLE_SECONDS = 5.0, 16.0
_RETRY_SECONDS = 0.25
_TEMPLATES_REMEMBERED = 2048
_WARNING_GAP_SECONDS = 10.0
_QUOTA_WORDS = ("exceeded quota", "status unknown for quota")
_QUOTA_SECONDS, _STALL_SECONDS = 3.0, 10.0  # For so long, jobs like one that met this are kept from the cluster.
_SHORTAGE_SECONDS = 60.0  # For so long after a namespace met its quota, its gangs take turns.
_RIGHT_SECONDS = 10.0  # For so long, an answer about the right to exec holds.
_STALLED = Objection(
    f"its API server answers, but did not create a pod within {WRITE_SECONDS:g} s",
    "Ask an operator to look for admission webhooks that do not answer, and to mend or remove them.",
)


class _StalledError(UnavailableError):
    pass


class Created(NamedTuple):
    pod: Pod
    shape: Shape  # No more than was reserved.


class Creator:
    def __init__(self, api: Api, admission: Admission, reservations: Reservations, settings: KubernetesCluster) -> None:
        self._api = api
        self._admission = admission
        self._reservations = reservations
        self._settings = settings
        self._builder = functools.lru_cache(_TEMPLATES_REMEMBERED)(self._draw)
        self._admitted: dict[tuple[PodBuilder, bytes], tuple[Shape, dict[str, str]]] = {}
        self._marks: dict[PodBuilder, dict[str, str]] = {}  # Of the templates to whose pods admission adds containers.
        self._trials: dict[Shape, asyncio.Task[None]] = {}
        self._short_until: dict[str, float] = {}  # By namespace.
        self._exec_reviews: dict[str, tuple[float, asyncio.Task[str]]] = {}  # By namespace, with their times.
        self._warned_at = float("-inf")

    async def create(
        self, launches: Sequence[Launch], names: Sequence[str], began_at: float
    ) -> list[Created | Refusal]:
        """A pod can exist despite a refusal. It is then found as a stray, and expires."""
        gang_maps = map_names(launches)
        outcomes: dict[int, Created | Refusal] = {}

        async def create_one(index: int) -> None:
            outcomes[index] = await self._create(launches[index], names[index], gang_maps[index], began_at)

        async def create_in_turn(gangs: Iterable[list[int]]) -> None:
            for members in gangs:
                await asyncio.gather(*map(create_one, members))

        # Side by side, gangs could each get a part of the quota that is left, time after time, and none start.
        in_turn: dict[str, dict[int, list[int]]] = {}  # By namespace and gang.
        at_once = []
        for index, launch in enumerate(launches):
            namespace = launch.template.shape.rules.namespace
            if launch.gang and began_at < self._short_until.get(namespace, 0):
                in_turn.setdefault(namespace, {}).setdefault(launch.gang.gang_id, []).append(index)
            else:
                at_once.append(index)
        await asyncio.gather(*(create_in_turn(gangs.values()) for gangs in in_turn.values()), *map(create_one, at_once))
        return [outcomes[index] for index in range(len(launches))]

    async def _create(self, launch: Launch, name: str, gang_map: str, began_at: float) -> Created | Refusal:
        shape = launch.template.shape
        if ANY_TAINT in shape.rules.tolerations:
            if shape not in self._trials:
                self._trials[shape] = asyncio.create_task(self._try_out(launch))
            await self._trials[shape]
            return Refusal(RefusalKind.CONFLICT, "it was not yet known which taints admission lets the pod tolerate")
        builder = self._builder(launch.template)
        if isinstance(builder, Refusal):
            return builder
        if needs_exec(launch.template.shape) and (refusal := await self._refuse_without_exec(builder.namespace)):
            return refusal
        reservation = await self._reserve_gpu(launch, builder, began_at) if share_of(shape) else ""
        if isinstance(reservation, Refusal):
            return reservation
        waiter_resources = builder.files and builder.files.waiter_resources
        try:
            body = builder.body(launch, name, gang_map, reservation)
        except InputError as error:
            return Refusal(RefusalKind.REJECTED, str(error))
        if marks := self._marks.get(builder):
            pod = msgspec.json.decode(body)
            pod["metadata"]["annotations"] |= marks
            body = msgspec.json.encode(pod)
        try:
            async with asyncio.timeout(began_at + _SETTLE_SECONDS - time.monotonic()):
                reply = await self._post(builder.namespace, name, body, began_at + _SEND_SECONDS)
                if reply.ok:
                    return await self._review(launch, builder, body, reply.body)
        except _StalledError:
            self._admission.note_objection(builder.namespace, shape, _STALLED, _STALL_SECONDS)
            return Refusal(RefusalKind.BUSY, _STALLED)
        except (TimeoutError, UnavailableError) as error:
            return Refusal(RefusalKind.BUSY, str(error) or "its API server did not say whether the pod was created")
        if builder.files:
            builder.files.heed(reply.message)
            if builder.files.waiter_resources != waiter_resources:
                return Refusal(RefusalKind.CONFLICT, "a LimitRange wants room for the container that waits for files")
        return self._refusal(launch, builder, reply.message)

    async def _reserve_gpu(self, launch: Launch, builder: PodBuilder, began_at: float) -> str | Refusal:
        namespace = self._settings.gpu_share_namespace
        if not namespace or launch.gpu_slot == NO_SLOT:
            return Refusal(RefusalKind.CONFLICT, "the job has a share of a GPU, but no device can be shared for it")
        joined = await self._reservations.join(launch, lambda: self._create_reservation(launch, namespace, began_at))
        if isinstance(joined, Refusal) and isinstance(joined.message, Objection):
            self._admission.note_objection(builder.namespace, launch.template.shape, joined.message, _QUOTA_SECONDS)
        return joined

    async def _create_reservation(self, launch: Launch, namespace: str, began_at: float) -> Pod | Refusal:
        """A denial fails no job, since it is not the job's pod that is denied."""
        body = reservation_body(launch, self._settings.name, self._settings.files_image)
        try:
            async with asyncio.timeout(began_at + _SETTLE_SECONDS - time.monotonic()):
                reply = await self._post(namespace, reservation_name(launch), body, began_at + _SEND_SECONDS)
                if reply.ok and (pod := decode_pod(reply.body)).is_inert:
                    return pod
                if reply.ok:
                    await delete_pod(self._api, pod, grace_seconds=1)
        except _StalledError:
            return Refusal(RefusalKind.BUSY, _STALLED)
        except (TimeoutError, UnavailableError) as error:
            return Refusal(RefusalKind.BUSY, str(error) or "its API server did not say whether the pod was created")
        objection = Objection(
            f'the namespace "{namespace}" takes no reservation pod for a shared GPU: '
            + ("admission gave it to another scheduler or to a node" if reply.ok else reply.message),
            "Ask an operator to see to the quota, rights and policies of the cluster's gpuShareNamespace.",
        )
        return Refusal(RefusalKind.WAIT, objection)

    async def _refuse_without_exec(self, namespace: str) -> Refusal | None:
        asked_at, review = self._exec_reviews.get(namespace, (0.0, None))
        if review is None or time.monotonic() >= asked_at + _RIGHT_SECONDS:
            review = asyncio.create_task(missing_exec_right(self._api, namespace))
            self._exec_reviews[namespace] = time.monotonic(), review
        try:
            problem = await review
        except UnavailableError as error:
            self._exec_reviews.pop(namespace, None)
            return Refusal(RefusalKind.BUSY, str(error))
        if not problem:
            return None
        objection = Objection(f"{problem}, which uploads, results, checkpoints and interactive jobs need", EXEC_REMEDY)
        self._admission.note_exec_objection(namespace, objection, _RIGHT_SECONDS)
        return Refusal(RefusalKind.WAIT, objection)

    async def dry_run(self, launch: Launch) -> Shape | None:
        """Return the shape that admission would give the pod, or None if it does not say. Nothing is stored."""
        builder = self._draw(launch.template)
        if isinstance(builder, Refusal):
            return None
        launch = launch._replace(node="any", gang=None, node_terms=())
        path = f"/api/v1/namespaces/{builder.namespace}/pods?dryRun=All"
        try:
            body = builder.body(launch, pod_name(launch), "")
            async with asyncio.timeout(_SETTLE_SECONDS):
                reply = await self._api.call("POST", path, body, send_by=time.monotonic() + _SETTLE_SECONDS)
        except (TimeoutError, UnavailableError):
            return None
        return self._admitted_shape(launch, builder, body, reply.body) if reply.ok else None

    async def _try_out(self, launch: Launch) -> None:
        """A denial fails no job, since the job might never have come to this cluster but for the trial."""
        reserved = launch.template.shape
        try:
            if actual := await self.dry_run(launch):
                self._admission.note_edit(reserved, actual)
        finally:
            self._admission.end_trial(reserved)
            del self._trials[reserved]

    def _draw(self, template: RunTemplate) -> PodBuilder | Refusal:
        account = self._admission.account(template.user, template.shape.rules.namespace)
        if isinstance(account, str):
            return Refusal(RefusalKind.REJECTED, account)
        if Ability.HOST_ACCESS in template.shape.rules.needs and not self._settings.allow_host_access:
            return Refusal(RefusalKind.REJECTED, "the pod could take over its node, and allowHostAccess is not set")
        try:
            return PodBuilder(
                template,
                account,
                self._settings.name,
                self._settings.allowed_service_accounts,
                self._settings.files_image,
            )
        except InputError as error:
            return Refusal(RefusalKind.REJECTED, str(error))

    async def _post(self, namespace: str, name: str, body: bytes, send_by: float) -> Reply:
        """Return the pod or a definite refusal. The fixed name makes it safe to ask again."""
        collection = f"/api/v1/namespaces/{namespace}/pods?fieldValidation=Strict"
        may_exist = was_readable = False
        while True:
            try:
                reply = await self._api.call("POST", collection, body, send_by=None if may_exist else send_by)
                if reply.ok:
                    return reply
                is_definite = _is_definite(reply)
                may_exist |= not is_definite and reply.status not in (401, 429)
                # Quota is checked before the name, so a refusal of a repeat says nothing about the first try.
                if may_exist and (found := await self._api.call("GET", pod_path(namespace, name))).status != 404:
                    if found.ok:
                        return found
                    raise found.error()
                # A server that has just restarted forbids everything, and may have read its roles only since the POST.
                if is_definite and (reply.status != 403 or was_readable or not may_exist):
                    return reply
                was_readable = may_exist
                self._warn(reply.error())
            except NotSentError:
                raise
            except UnavailableError as error:
                may_exist, was_readable = True, False
                self._warn(error)
                if isinstance(error, NoAnswerError):
                    return await self._find_unanswered(namespace, name)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _find_unanswered(self, namespace: str, name: str) -> Reply:
        """There is no time left for another try, but there is for telling a lost reply from slow admission."""
        found = await self._api.call("GET", pod_path(namespace, name))
        if not found.ok:
            raise _StalledError if found.status == 404 else found.error()
        return found

    async def _review(self, launch: Launch, builder: PodBuilder, sent: bytes, created: bytes) -> Created | Refusal:
        pod, reserved = decode_pod(created), launch.template.shape
        key = builder, edits.fingerprint(created)
        admitted = self._admitted.get(key)
        if admitted is None:
            if len(self._admitted) >= _TEMPLATES_REMEMBERED:
                self._admitted.clear()
                self._marks.clear()
            actual = self._admitted_shape(launch, builder, sent, created)
            actual = reserved if edits.differs_only_in_more_tolerations(actual, reserved) else actual
            admitted = self._admitted[key] = actual, added_containers.marks_for(sent, pod)
        actual, marks = admitted
        if not pod.is_inert:
            refusal = Refusal(RefusalKind.REJECTED, "admission gave the pod to another scheduler or to a node")
            log_removal("deleting", pod, launch.job_id, refusal.message)  # It may have started.
        elif share_of(reserved) and edits.requests_gpus(created):
            refusal = Refusal(RefusalKind.REJECTED, f"the job has a share of a GPU, but admission gave its pod {GPU}")
        elif actual is not reserved and self._must_be_placed_again(actual, reserved):
            self._admission.note_edit(reserved, actual)
            refusal = Refusal(RefusalKind.CONFLICT, "admission changed what the pod needs")
        elif marks or builder in self._marks:
            self._marks[builder] = marks
            return Created(await self._marked(pod, marks), actual)
        else:
            return Created(pod, actual)
        await delete_pod(self._api, pod)
        return refusal

    def _admitted_shape(self, launch: Launch, builder: PodBuilder, sent: bytes, created: bytes) -> Shape:
        shape = launch.template.shape
        if self._admission.source(shape):
            shape = edits.as_submitted(shape, launch.template.pod)
        return edits.admitted_shape(shape, sent, created, launch.node if builder.needs_scheduler else None)

    async def _marked(self, pod: Pod, marks: dict[str, str]) -> Pod:
        """Only the first pods of a template need a patch. Later ones are sent with the marks that those got."""
        wanted = {mark: marks.get(mark) for mark in (added_containers.ADDED, added_containers.OUTLASTING)}
        if all(pod.metadata.annotations.get(mark) == value for mark, value in wanted.items()):
            return pod
        patch = msgspec.json.encode({"metadata": {"uid": pod.metadata.uid, "annotations": wanted}})
        reply = await self._api.call("PATCH", pod.path, patch, content_type=MERGE_PATCH)
        if not reply.ok:
            raise reply.error()
        return decode_pod(reply.body)

    def _must_be_placed_again(self, actual: Shape, reserved: Shape) -> bool:
        # Labels count only once, since a webhook may give each pod others.
        is_first = self._admission.source(reserved) is not Evidence.OWN_POD
        relabelled = is_first and actual.rules.labels != reserved.rules.labels
        return relabelled or edits.needs_more(actual, reserved)

    def _refusal(self, launch: Launch, builder: PodBuilder, message: str) -> Refusal:
        for words in _QUOTA_WORDS:
            if words in message:
                details = message[message.index(words) :]
                objection = Objection(
                    f'the namespace "{builder.namespace}" has {details}',
                    "Wait for other pods of that namespace to end, or ask an operator to raise its ResourceQuota.",
                )
                self._admission.note_objection(builder.namespace, launch.template.shape, objection, _QUOTA_SECONDS)
                self._short_until[builder.namespace] = time.monotonic() + _SHORTAGE_SECONDS
                return Refusal(RefusalKind.WAIT, objection)
        return Refusal(RefusalKind.WAIT if "failed calling webhook" in message else RefusalKind.REJECTED, message)

    def _warn(self, error: UnavailableError) -> None:
        if time.monotonic() > self._warned_at + _WARNING_GAP_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("creating a pod: %s", error)


def _is_definite(reply: Reply) -> bool:
    """Say whether this request certainly created nothing, and a repeat would get the same answer."""
    if "denied the request" in reply.message or "failed calling webhook" in reply.message:
        return True  # A webhook picks its own code.
    if "not yet ready to handle request" in reply.message:
        return False  # So admission forbids pods while the server starts.
    return 400 <= reply.status < 500 and reply.status not in (401, 408, 409, 429)
