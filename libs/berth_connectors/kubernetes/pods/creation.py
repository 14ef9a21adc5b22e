"""Creates inert pods, and reads the cluster's answers as refusals."""

import asyncio
import functools
import logging
import time
from typing import NamedTuple

from berth_connectors.interface import Launch, Refusal, RefusalKind, RunTemplate
from berth_connectors.kubernetes.client.api import Api, NotSentError, Reply
from berth_connectors.kubernetes.client.objects import Pod, decode_pod, pod_path
from berth_connectors.kubernetes.pods import edits
from berth_connectors.kubernetes.pods.admission import Admission
from berth_connectors.kubernetes.pods.pod_builder import PodBuilder
from berth_connectors.kubernetes.pods.pod_writes import delete_pod
from berth_core.errors import InputError, UnavailableError
from berth_core.model import Ability, Shape
from berth_runtime.config.schema import KubernetesCluster

log = logging.getLogger(__name__)

# Counted from the start of the batch. A Reserve call times out at 20 s.
_SEND_SECONDS, _SETTLE_SECONDS = 5.0, 16.0
_RETRY_SECONDS = 0.25
_TEMPLATES_REMEMBERED = 2048
_WARNING_GAP_SECONDS = 10.0
_QUOTA_WORDS = ("exceeded quota", "status unknown for quota")


class Created(NamedTuple):
    pod: Pod
    shape: Shape  # No more than was reserved.


class Creator:
    def __init__(self, api: Api, admission: Admission, settings: KubernetesCluster) -> None:
        self._api = api
        self._admission = admission
        self._settings = settings
        self._builder = functools.lru_cache(_TEMPLATES_REMEMBERED)(self._draw)
        self._admitted: dict[tuple[PodBuilder, bytes], Shape] = {}
        self._warned_at = float("-inf")

    async def create(self, launch: Launch, name: str, gang_map: str, began_at: float) -> Created | Refusal:
        """A pod can exist despite a refusal. The watch then finds it, and it expires."""
        builder = self._builder(launch.template)
        if isinstance(builder, Refusal):
            return builder
        try:
            body = builder.body(launch, name, gang_map)
        except InputError as error:
            return Refusal(RefusalKind.REJECTED, str(error))
        try:
            async with asyncio.timeout(began_at + _SETTLE_SECONDS - time.monotonic()):
                reply = await self._post(builder.namespace, name, body, began_at + _SEND_SECONDS)
                if reply.ok:
                    return await self._review(launch, builder, body, reply.body)
        except (TimeoutError, UnavailableError) as error:
            return Refusal(RefusalKind.BUSY, str(error) or "its API server did not say whether the pod was created")
        return self._refusal(launch, builder, reply.message)

    def _draw(self, template: RunTemplate) -> PodBuilder | Refusal:
        account = self._admission.account(template.user, template.shape.rules.namespace)
        if isinstance(account, str):
            return Refusal(RefusalKind.REJECTED, account)
        if Ability.HOST_ACCESS in template.shape.rules.needs and not self._settings.allow_host_access:
            return Refusal(RefusalKind.REJECTED, "the pod could take over its node, and allowHostAccess is not set")
        try:
            return PodBuilder(template, account, self._settings.name, self._settings.allowed_service_accounts)
        except InputError as error:
            return Refusal(RefusalKind.REJECTED, str(error))

    async def _post(self, namespace: str, name: str, body: bytes, send_by: float) -> Reply:
        """Return the pod or a definite refusal. The fixed name makes it safe to ask again."""
        collection = f"/api/v1/namespaces/{namespace}/pods?fieldValidation=Strict"
        may_exist = False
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
                if is_definite:
                    return reply
                self._warn(reply.error())
            except NotSentError:
                raise
            except UnavailableError as error:
                may_exist = True
                self._warn(error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _review(self, launch: Launch, builder: PodBuilder, sent: bytes, created: bytes) -> Created | Refusal:
        pod, reserved = decode_pod(created), launch.template.shape
        key = builder, edits.fingerprint(created)
        actual = self._admitted.get(key)
        if actual is None:
            if len(self._admitted) >= _TEMPLATES_REMEMBERED:
                self._admitted.clear()
            actual = edits.admitted_shape(reserved, sent, created, launch.node if builder.needs_scheduler else None)
            actual = self._admitted[key] = reserved if actual == reserved else actual
        if not pod.is_inert:
            refusal = Refusal(RefusalKind.REJECTED, "admission gave the pod to another scheduler or to a node")
        elif actual is not reserved and self._must_be_placed_again(actual, reserved):
            self._admission.note_edit(reserved, actual)
            refusal = Refusal(RefusalKind.CONFLICT, "admission changed what the pod needs")
        else:
            return Created(pod, actual)
        await delete_pod(self._api, pod)
        return refusal

    def _must_be_placed_again(self, actual: Shape, reserved: Shape) -> bool:
        # Labels count only once, since a webhook may give each pod others.
        relabelled = actual.rules.labels != reserved.rules.labels and not self._admission.is_edited(reserved)
        return relabelled or edits.needs_more(actual, reserved)

    def _refusal(self, launch: Launch, builder: PodBuilder, message: str) -> Refusal:
        for words in _QUOTA_WORDS:
            if words in message:
                details = message[message.index(words) :]
                self._admission.note_quota(builder.namespace, launch.template.shape, details)
                return Refusal(RefusalKind.WAIT, f'the namespace "{builder.namespace}" has {details}')
        return Refusal(RefusalKind.WAIT if "failed calling webhook" in message else RefusalKind.REJECTED, message)

    def _warn(self, error: UnavailableError) -> None:
        if time.monotonic() > self._warned_at + _WARNING_GAP_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("creating a pod: %s", error)


def _is_definite(reply: Reply) -> bool:
    """Say whether this request certainly created nothing, and a repeat would get the same answer."""
    if "denied the request" in reply.message or "failed calling webhook" in reply.message:
        return True  # A webhook picks its own code.
    return 400 <= reply.status < 500 and reply.status not in (401, 408, 409, 429)
