"""Says, in the same words everywhere, why a cluster that dials out cannot be reached."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from berth_api.v1.fleet_pb2 import Cluster
from berth_ledger import invitations
from berth_ledger.db.database import Ledger
from berth_ledger.invitations import Invitation
from berth_runtime.rpc.discovery import THROUGH_TUNNEL
from berth_runtime.service import Service


class Absence(NamedTuple):
    problem: str
    remedy: str


def is_configured(service: Service, cluster: str) -> bool:
    return service.discovery.agent_addresses.get(cluster, THROUGH_TUNNEL) != THROUGH_TUNNEL


async def among(service: Service, ledger: Ledger, names: Iterable[str]) -> dict[str, Invitation]:
    """Return the invitations of these clusters. A mesh that has only configured ones reads nothing."""
    wanted = [name for name in names if not is_configured(service, name)]
    return await ledger.read_at_once(invitations.find, wanted) if wanted else {}


async def absences(service: Service, ledger: Ledger, names: Iterable[str]) -> dict[str, Absence]:
    found = await among(service, ledger, names)
    return {name: absence for name, each in found.items() if (absence := absence_of(each))}


async def complete(service: Service, ledger: Ledger, clusters: Iterable[Cluster]) -> None:
    """Add what the ledger knows to what the agents said."""
    by_name = {cluster.name: cluster for cluster in clusters}
    for name, invitation in (await among(service, ledger, by_name)).items():
        cluster = by_name[name]
        cluster.invitation = invitation.state
        cluster.labels.update(invitation.labels)
        if absence := absence_of(invitation):
            cluster.ready, cluster.message = False, absence.problem


def absence_of(invitation: Invitation) -> Absence | None:
    name, end = invitation.cluster, moment(invitation.expires_at)
    invite, revoke = f'"berth clusters invite {name}"', f'"berth clusters revoke {name}"'
    match invitation.state:
        case "invited":
            remedy = f'Start its agent with "berth serve agent --join" and its token before {end}.'
            return Absence("invited, and has not joined yet", remedy)
        case "expired":
            remedy = f"An administrator can run {invite} for a new token, or {revoke} to remove it."
            return Absence(f"invited, but its join token expired unused at {end}", remedy)
        case "revoked":
            remedy = (
                f'An administrator can run {invite} to take it back, or "berth clusters give-up {name}" '
                "once its runs are known to be dead."
            )
            return Absence("revoked", remedy)
    if invitation.has_lapsed:
        remedy = f"An administrator can run {revoke} and {invite}, and start its agent with the new token."
        return Absence(f"out of contact (its certificate expired at {end})", remedy)
    if not invitation.is_connected:
        remedy = "Check that its agent runs and can reach Submit, and read that agent's log."
        return Absence("out of contact (it has joined, but its agent is not connected)", remedy)
    return None


def moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
