"""Signs in to a mesh, and out of it."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from berth._endpoint import Endpoint, Locator, local_endpoint, trusted_roots
from berth._errors import AccessDeniedError, BerthError, InvalidRequestError
from berth._retry import RETRY_SECONDS, Contact
from berth._sign_in import provider
from berth._sign_in.flows import Flow, has_browser
from berth._sign_in.kept import SignIn, SignInFile, canonical, latest_address
from berth._transport import Transport
from berth.supervisor.files import MeshDir
from berth_api.v1.sign_in_pb2 import GetSignInRequest, WhoAmIRequest, WhoAmIResponse

Tell = Callable[[str], None]


class _Unkept(Locator):
    """Reaches a mesh just as later commands will, with a sign-in that is not kept yet."""

    def __init__(self, sign_in: SignIn) -> None:
        super().__init__(sign_in.address, "unused", None)
        self._sign_in, self._team = sign_in, sign_in.team

    def find(self) -> Endpoint:
        return self._remote(self._sign_in.id_token, self._sign_in)


def log_in(address: str, team: str | None, *, device: bool, port: int, tell: Tell) -> tuple[str, WhoAmIResponse]:
    """Return the mesh's address, and whom it takes the person for. Nothing is kept unless it admits them."""
    here = Locator(None, None, MeshDir(None).path)
    file = SignInFile(_chosen(address) or here.local_address())
    if not file.address:
        raise InvalidRequestError('name the mesh, as in "berth login berth.example.com:7443"', "NO_MESH")
    earlier = SignIn(file.address)
    with suppress(AccessDeniedError):
        earlier = file.read()
    sign_in = dataclasses.replace(_connection(earlier, here), team=earlier.team if team is None else team)
    offer = _ask(sign_in, "GetSignIn", GetSignInRequest())
    if not offer.issuer:
        problem = f"Berth at {file.address} has no sign-in. Ask its operator for a token, and set BERTH_TOKEN."
        raise InvalidRequestError(problem, "NO_SIGN_IN")
    client = {"issuer": offer.issuer, "client_id": offer.client_id, "client_secret": offer.client_secret}
    sign_in = dataclasses.replace(sign_in, provider_ca_pem=offer.ca_pem, **client)
    sign_in = _prove(sign_in, list(offer.scopes), device, port, tell)
    try:
        who = _ask(sign_in, "WhoAmI", WhoAmIRequest(signing_in=True))
    except AccessDeniedError as error:
        if error.reason != "NOT_IN_TEAM" or team is not None or not sign_in.team:
            raise
        tell(f'You are not in "{sign_in.team}", the team of your last sign-in.')
        who = _ask(sign_in := dataclasses.replace(sign_in, team=""), "WhoAmI", WhoAmIRequest(signing_in=True))
    with file.locked():
        file.write(sign_in)
        file.make_latest()
    if not sign_in.refresh_token:
        tell("The provider gave no refresh token, so you must sign in again when the ID token expires.")
    return file.address, who


def log_out(address: str, tell: Tell) -> str | None:
    """Return the address that was signed out of, if any."""
    file = SignInFile(_chosen(address))
    if not (os.path.exists(file.path) or (file.address and file.address == canonical(latest_address()))):
        return None
    with file.locked():
        try:
            kept = file.read()
            if kept.refresh_token and not kept.revocation_endpoint:
                tell("The provider cannot revoke a refresh token. Its own pages may let you end the sign-in.")
            elif kept.refresh_token:
                provider.post(kept, kept.revocation_endpoint, token=kept.refresh_token, token_type_hint="refresh_token")
        except BerthError as error:
            tell(f"The refresh token was not revoked ({error.reason}). The provider's own pages may let you end it.")
        file.remove()
    return file.address


def _chosen(address: str) -> str:
    return address or os.environ.get("BERTH_ADDRESS") or latest_address()


def _connection(earlier: SignIn, here: Locator) -> SignIn:
    """Decide how the mesh's certificate is checked from now on."""
    new = SignIn(earlier.address, allow_unencrypted=here.allow_unencrypted)
    if ca_file := os.environ.get("BERTH_CA_FILE"):
        pem = (trusted_roots(ca_file) or b"").decode(errors="replace")
        return dataclasses.replace(new, ca_file=os.path.abspath(os.path.expanduser(ca_file)), ca_pem=pem)
    if new.address != here.local_address():
        return dataclasses.replace(new, ca_file=earlier.ca_file, ca_pem=earlier.ca_pem, tls_name=earlier.tls_name)
    if trust := local_endpoint(MeshDir(None), new.address, "").trust:
        return dataclasses.replace(new, ca_pem=(trust.roots or b"").decode(errors="replace"), tls_name=trust.name)
    return new


def _prove(sign_in: SignIn, scopes: list[str], device: bool, port: int, tell: Tell) -> SignIn:
    endpoints = provider.discover(sign_in)
    sign_in = dataclasses.replace(
        sign_in,
        token_endpoint=endpoints["token_endpoint"],
        revocation_endpoint=endpoints.get("revocation_endpoint", ""),
    )
    flow, open_browser = Flow(sign_in, scopes, tell), not device and has_browser()
    for_devices = None if open_browser else endpoints.get("device_authorization_endpoint")
    if for_devices and (proven := flow.by_device(for_devices)):
        return proven
    if "authorization_endpoint" not in endpoints:
        raise provider.unusable("the provider has no page to sign in at")
    return flow.by_redirect(endpoints["authorization_endpoint"], port, open_browser=open_browser)


def _ask(sign_in: SignIn, method: str, request: Any) -> Any:
    with closing(Transport(Contact(_Unkept(sign_in), RETRY_SECONDS))) as transport:
        return transport.call(method, request)
