"""Trades the caller's credential for a link that signs a browser in to the console."""

import http.client
import re
import ssl
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import tenacity

from berth._endpoint import Endpoint, Locator
from berth._errors import BerthError, UnavailableError
from berth._retry import RETRY_SECONDS, Contact, acting_for
from berth._transport import Transport
from berth_api.v1.sign_in_pb2 import GetSignInRequest, WhoAmIRequest
from berth_runtime.rpc.addresses import is_loopback

_WAIT_SECONDS = 30


def make_link(state_dir: Path | None) -> str:
    if acting_for.get() is not None:
        raise BerthError("the console signs you in only as yourself. Leave out --as.", "NO_CONSOLE")
    locator = Locator(None, None, state_dir)
    with closing(Transport(Contact(locator, RETRY_SECONDS))) as transport:
        transport.call("WhoAmI", WhoAmIRequest())  # It refreshes a sign-in, and explains a bad token.
        url = transport.call("GetSignIn", GetSignInRequest()).console_url
    endpoint = locator.find()
    check_url(url, mesh_is_here=is_loopback(endpoint.address) or endpoint.address == locator.local_address())
    try:
        status, text = _post(url, endpoint)
    except ssl.SSLCertVerificationError as error:
        problem = f"the certificate of {url} is not trusted here ({error.verify_message})"
        raise BerthError(f"{problem}. Set BERTH_CA_FILE to a copy of its authority's.", "NO_CONSOLE") from None
    except (OSError, http.client.HTTPException) as error:
        problem = f"the console does not answer at {url} ({error}). Ask the mesh's operator to look at its log."
        raise UnavailableError(problem, "NO_CONSOLE") from None
    if status != 200 or not re.fullmatch(r"[\w-]+", text):
        raise BerthError(f"the console at {url} gave no link (status {status}): {text[:200]}", "NO_CONSOLE")
    return f"{url}/sign-in/link?code={text}"


def check_url(url: str, *, mesh_is_here: bool) -> None:
    if not url:
        problem = "this mesh names no console. Its operator can set services.console, or consoleUrl."
    elif url.startswith("https://"):
        return
    elif not is_loopback(f"{urlsplit(url).hostname}:0"):
        problem = f"the console at {url} has no TLS, so your credential was not sent. Its operator can make it https."
    elif not mesh_is_here:
        problem = "this mesh serves its console only to its own machine. Its operator can set an https consoleUrl."
    else:
        return
    raise BerthError(problem, "NO_CONSOLE")


# `berth up` does not wait for the console, so it may still be starting.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ConnectionRefusedError),
    wait=tenacity.wait_fixed(0.1),
    stop=tenacity.stop_after_delay(_WAIT_SECONDS),
    reraise=True,
)
def _post(url: str, endpoint: Endpoint) -> tuple[int, str]:
    """This client follows no redirect and uses no proxy, either of which would be given the credential."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=_WAIT_SECONDS)
    if parts.scheme == "https":
        context = ssl.create_default_context()
        if endpoint.trust and endpoint.trust.roots:
            context.load_verify_locations(cadata=endpoint.trust.roots.decode("ascii", errors="ignore"))
        connection = http.client.HTTPSConnection(parts.netloc, timeout=_WAIT_SECONDS, context=context)
    with closing(connection):
        connection.request("POST", "/sign-in/link", headers={"Origin": url, **dict(endpoint.metadata)})
        response = connection.getresponse()
        return response.status, response.read(1000).decode(errors="replace")
