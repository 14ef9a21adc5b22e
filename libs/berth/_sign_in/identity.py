"""What both clients make of the answer to WhoAmI."""

from datetime import UTC

from berth._retry import Contact
from berth._types import Identity
from berth_api.v1.sign_in_pb2 import WhoAmIRequest, WhoAmIResponse

__all__ = ["WhoAmIRequest", "read"]


def read(who: WhoAmIResponse, contact: Contact) -> Identity:
    return Identity(
        user=who.user,
        person=who.person or None,
        admin=who.admin,
        teams=tuple(who.teams),
        token=who.token,
        expire_time=who.expire_time.ToDatetime(UTC) if who.HasField("expire_time") else None,
        address=contact.locator.fixed_address or contact.endpoint().address,
        source=contact.locator.source,
    )
