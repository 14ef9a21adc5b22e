import contextlib
import ctypes
import getpass
import platform
import sys
from typing import TYPE_CHECKING

from berth_api.v1.accounting_pb2_grpc import add_AccountingServiceServicer_to_server as add_accounting
from berth_api.v1.admin_pb2_grpc import add_AdminServiceServicer_to_server as add_admin
from berth_api.v1.audit_pb2_grpc import add_AuditServiceServicer_to_server as add_audit
from berth_api.v1.exec_pb2_grpc import add_ExecServiceServicer_to_server as add_exec
from berth_api.v1.files_pb2_grpc import add_FileServiceServicer_to_server as add_file
from berth_api.v1.hosts_pb2_grpc import add_HostServiceServicer_to_server as add_host
from berth_api.v1.moves_pb2_grpc import add_MovesServiceServicer_to_server as add_moves
from berth_api.v1.sharing_pb2_grpc import add_SharingServiceServicer_to_server as add_sharing
from berth_api.v1.sign_in_pb2_grpc import add_SignInServiceServicer_to_server as add_sign_in
from berth_api.v1.submit_pb2_grpc import add_SubmitServiceServicer_to_server as add_submit
from berth_api.v1.token_pb2_grpc import add_TokenServiceServicer_to_server as add_token
from berth_api.v1.tunnel_pb2_grpc import add_TunnelServiceServicer_to_server as add_tunnel
from berth_ledger import leases
from berth_ledger.db.checks import check_ledger
from berth_ledger.db.open import open_ledger
from berth_ledger.events.feed import EventFeed
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.blobs.open import open_blobs
from berth_runtime.plugin_loader import PerPool
from berth_runtime.rpc.console_address import console_url
from berth_runtime.server.grpc_server import ServiceRegistration, serving
from berth_runtime.server.rate_limits import RateLimiter
from berth_runtime.service import Service
from berth_runtime.tasks import keep_running, until_first_ends
from berth_runtime.telemetry.metric_names import POOL_OWNED
from berth_runtime.telemetry.metrics import Reading
from berth_submit.agents import Agents
from berth_submit.api.admin import AdminServicer
from berth_submit.api.authentication import Credentials
from berth_submit.api.execs import ExecServicer
from berth_submit.api.files import CHUNK_CALLS, FileServicer
from berth_submit.api.hosts import HostServicer
from berth_submit.api.jobs import SubmitServicer
from berth_submit.api.sharing import SharingServicer, store_pools
from berth_submit.api.tokens import TokenServicer
from berth_submit.checks import check_contact, check_unlisted_clusters, check_unlisted_pools
from berth_submit.files.archives import Archives
from berth_submit.files.chunks import Chunks
from berth_submit.files.collection import keep_collecting
from berth_submit.files.node_calls import NodeCalls
from berth_submit.files.own_store import OwnStore
from berth_submit.files.relay import relay_store
from berth_submit.housekeeping import keep_house
from berth_submit.intake.job_limits import JobLimits
from berth_submit.intake.validation import MAX_REQUEST_BYTES
from berth_submit.logs.keeper import LogKeeper
from berth_submit.moves.servicer import MovesServicer
from berth_submit.pool_leader import own_pool
from berth_submit.records.accounting import AccountingServicer
from berth_submit.records.audit import AuditServicer
from berth_submit.sign_in.entries import noting_sign_ins
from berth_submit.sign_in.servicer import SignInServicer
from berth_submit.store import Store
from berth_submit.tunnels.expiries import read_expiries
from berth_submit.tunnels.roster import Roster
from berth_submit.tunnels.servicer import TunnelServicer

if TYPE_CHECKING:
    from berth_submit.sign_in.people import People

# Users' costly work runs on threads, and the event loop may wait this long for the GIL after each of its system calls.
_SWITCH_SECONDS = 0.0005
_M_ARENA_MAX = -8  # From glibc's malloc.h.


async def serve(service: Service) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    if platform.libc_ver()[0] == "glibc":  # Or each thread keeps the room of the largest request that it met.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    plugins = PerPool(service.config, lambda each: each)
    async with contextlib.AsyncExitStack() as stack:
        unowned = [Reading(POOL_OWNED, (pool,), 0) for pool in service.config.pool_names]
        stack.enter_context(service.metrics.reporting(lambda: unowned))
        ledger = open_ledger(service.config, service.state)
        stack.push_async_callback(ledger.close)
        await store_pools(service.config, ledger)
        roster = Roster(service)
        await stack.enter_async_context(roster.following(ledger))
        tunnels = TunnelServicer(service, ledger, roster)
        stack.push_async_callback(tunnels.close)
        service.examiners.append(lambda: check_ledger(service.config, in_use=True))
        service.examiners.append(lambda: check_contact(service, ledger))
        service.examiners.append(lambda: check_unlisted_clusters(service, ledger))
        service.examiners.append(lambda: check_unlisted_pools(service, ledger))
        stack.enter_context(service.metrics.asking(lambda: read_expiries(ledger)))
        store = Store(ledger, EventFeed(ledger), TemplateCache())
        people, folder_secret = _people(service), service.state.token.read_text().strip()
        id_tokens = noting_sign_ins(ledger, people.authenticate) if people else None
        credentials = Credentials(ledger, folder_secret, _owner(), id_tokens)
        blobs = OwnStore(open_blobs(service.config, service.state), ledger, service.config.store)
        service.examiners.append(blobs.check)
        log_keeper = LogKeeper(service, ledger, blobs)
        service.examiners.append(log_keeper.check)
        chunks = Chunks(service, ledger, blobs)
        archives = Archives(service.config.store, ledger, chunks)
        job_limits = JobLimits(service.config.limits, ledger)
        await stack.enter_async_context(
            serving(
                service,
                [
                    ServiceRegistration("SubmitService", add_submit, SubmitServicer(service, store, blobs, job_limits)),
                    ServiceRegistration("AccountingService", add_accounting, AccountingServicer(ledger)),
                    ServiceRegistration("AdminService", add_admin, AdminServicer(service, store)),
                    ServiceRegistration("AuditService", add_audit, AuditServicer(ledger)),
                    ServiceRegistration("FileService", add_file, FileServicer(service, store, chunks, archives)),
                    ServiceRegistration("ExecService", add_exec, ExecServicer(store, Agents(service))),
                    ServiceRegistration("HostService", add_host, HostServicer(service, ledger)),
                    ServiceRegistration("MovesService", add_moves, MovesServicer(service, store, plugins)),
                    ServiceRegistration("SharingService", add_sharing, SharingServicer(service.config, ledger)),
                    ServiceRegistration(
                        "SignInService", add_sign_in, SignInServicer(people, ledger, console_url(service.config))
                    ),
                    ServiceRegistration("TokenService", add_token, TokenServicer(ledger, credentials)),
                    ServiceRegistration("TunnelService", add_tunnel, tunnels, guards_itself=True),
                    *_autoscaling(service, store),
                ],
                credentials.authenticate,
                # A request that is slightly too large still arrives, and is told what to do.
                limiter=RateLimiter(service.config.limits, MAX_REQUEST_BYTES + 2 * 2**20, CHUNK_CALLS),
            )
        )

        async def dispatch(pool: str, fence: int) -> None:
            await keep_running(
                f"the queue of pool {pool}", lambda: own_pool(service, store, plugins[pool], pool, fence)
            )

        await until_first_ends(
            keep_running("following the ledger's events", store.feed.follow),
            keep_running("reading the tokens", credentials.run),
            *([keep_running("fetching the provider's keys", people.provider.run)] if people else []),
            keep_running("counting unfinished jobs", job_limits.run),
            roster.tell_samplers(),
            log_keeper.run(),
            relay_store(service.agents, ledger, NodeCalls(service, store, chunks, archives).answer),
            keep_running(
                "freeing the store", lambda: keep_collecting(ledger, blobs, service.config.store.result_seconds)
            ),
            keep_house(service.config, ledger),
            leases.hold(ledger, service.seat, "pool", lambda: service.config.pool_names, dispatch),
        )


def _autoscaling(service: Service, store: Store) -> list[ServiceRegistration]:
    if service.config.autoscaling is None:
        return []
    from berth_api.v1.autoscaling_pb2_grpc import add_AutoscalingServiceServicer_to_server as add_autoscaling
    from berth_submit.autoscaling.servicer import AutoscalingServicer

    return [ServiceRegistration("AutoscalingService", add_autoscaling, AutoscalingServicer(service, store.ledger))]


def _people(service: Service) -> "People | None":
    if service.config.oidc is None:
        return None
    from berth_submit.sign_in.people import People

    people = People(service.config.oidc, lambda: service.discovery.config)
    service.examiners.append(people.check)
    return people


def _owner() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "admin"
