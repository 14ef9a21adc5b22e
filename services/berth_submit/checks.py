"""What Submit tells `berth doctor` about invited clusters, and work that the configuration has left behind."""

import time

from berth_ledger import clusters, invitations
from berth_ledger.db.database import Ledger
from berth_ledger.sharing import pools
from berth_runtime.doctor.peers import check_peers
from berth_runtime.doctor.report import Check, about, bounded, fault, fine, together, warning
from berth_runtime.service import Service
from berth_submit import invited

_WARN_SECONDS = 7 * 86_400


async def check_contact(service: Service, ledger: Ledger) -> list[Check]:
    """Check every peer. Where the ledger knows why a cluster does not answer, that replaces the failed call."""
    absent: dict[str, list[Check]] = {}

    async def find() -> list[Check]:
        found = await invited.among(service, ledger, list(service.agents.clusters))
        checks = []
        for name, each in found.items():
            own = about(f"agent {name}", check_invitation(each, service.config.pool_names))
            if invited.absence_of(each):
                absent[name] = own
            checks += own
        return checks

    peers = check_peers(service.channels, service.agents, service.discovery)
    checks = await together([peers, bounded("invitations", find(), "Check the ledger.")])
    return [each for each in checks if each in absent.get(_cluster_of(each), [each])]


def _cluster_of(check: Check) -> str:
    service, _, rest = check.subject.partition(" ")
    return rest.partition(" ")[0] if service == "agent" else ""


def check_invitation(invitation: invitations.Invitation, pool_names: list[str]) -> list[Check]:
    checks, joined = [], invitation.state == "joined"
    if absence := invited.absence_of(invitation):
        checks.append((fault if joined else warning)("contact", f"it is {absence.problem}. {absence.remedy}"))
    if joined and not invitation.has_lapsed:
        end = invited.moment(invitation.expires_at)
        if invitation.expires_at - time.time() < _WARN_SECONDS:
            remedy = "Its agent renews it only while connected, so read that agent's log."
            checks.append(warning("certificate", f"its certificate expires at {end}. {remedy}"))
        else:
            checks.append(fine("certificate", f"its certificate is good until {end}"))
    if invitation.pool and invitation.pool not in pool_names and invitation.state != "revoked":
        remedy = "Put the pool back, or revoke the cluster and invite it again."
        checks.append(warning("pools", f'its pool "{invitation.pool}" is not in the configuration. {remedy}'))
    return checks


async def check_unlisted_clusters(service: Service, ledger: Ledger) -> list[Check]:
    async def find() -> list[Check]:
        return [
            warning(
                "runs",
                f'cluster "{name}" is not in the configuration, and has {count:,} open run(s), whose jobs cannot end. '
                f'List or invite it again, or run "berth clusters give-up {name}" once they are known to be dead.',
            )
            for name, count in sorted((await ledger.read(clusters.count_open_runs)).items())
            if name not in service.agents.clusters
        ]

    return await bounded("runs", find(), "Check the ledger.")


async def check_unlisted_pools(service: Service, ledger: Ledger) -> list[Check]:
    async def find() -> list[Check]:
        return [
            warning(
                "pools",
                f'pool "{name}" is not in the configuration, and has {count:,} unfinished job(s), of which none will '
                f'start. Put it back, or run "berth cancel --pool {name}".',
            )
            for name, count in (await ledger.read(pools.left_behind, service.config.pool_names)).items()
        ]

    return await bounded("pools", find(), "Check the ledger.")
