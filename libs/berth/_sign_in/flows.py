"""The two ways in which a person proves to the provider who they are."""

import base64
import hashlib
import os
import queue
import secrets
import sys
import threading
import time
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl, urlencode

from berth._errors import AccessDeniedError, BerthError, UnavailableError
from berth._sign_in import provider
from berth._sign_in.kept import SignIn

_BROWSER_SECONDS = 600


def has_browser() -> bool:
    """Whether one can be opened in front of the person, on this machine."""
    if os.environ.get("SSH_CONNECTION") or os.environ.get("SSH_TTY"):
        return False
    return sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


class Flow:
    """One attempt to sign in. Each way returns `sign_in` with its tokens."""

    def __init__(self, sign_in: SignIn, scopes: Sequence[str], tell: Callable[[str], None], verifier: str = "") -> None:
        """Given the `verifier` of an earlier one, it carries on that attempt."""
        self._sign_in, self._scopes, self._tell = sign_in, scopes, tell
        self.verifier = verifier or secrets.token_urlsafe(48)
        challenge, self._state, self._nonce = (_digest(use + self.verifier) for use in ("", "state ", "nonce "))
        # Some providers demand PKCE in the device flow too.
        self._request = {"scope": " ".join(scopes), "code_challenge": challenge, "code_challenge_method": "S256"}

    def by_device(self, endpoint: str) -> SignIn | None:
        """Return None if the provider does not let this client use the flow."""
        try:
            offer = provider.post(self._sign_in, endpoint, **self._request)
        except provider.RefusalError as error:
            self._tell(f"For the device flow, {error}.")
            return None
        try:
            page = offer.get("verification_uri_complete") or offer.get("verification_uri") or offer["verification_url"]
            shown, code = offer["user_code"], str(offer["device_code"])
            interval, end = max(1, int(offer.get("interval", 5))), time.monotonic() + int(offer["expires_in"])
        except (KeyError, TypeError, ValueError):
            raise provider.unusable("the provider's device code is not valid") from None
        self._tell(f"Open this page on any device:\n  {provider.require_protected(str(page))}\nYour code is {shown}.")
        while time.monotonic() < end:
            time.sleep(interval)
            try:
                reply = self._redeem(grant_type="urn:ietf:params:oauth:grant-type:device_code", device_code=code)
                return provider.with_tokens(self._sign_in, reply)
            except UnavailableError as error:
                self._tell(str(error).replace("Try again.", "Still trying."))
                interval = min(2 * interval, max(interval, 30))
            except provider.RefusalError as error:
                if error.code == "expired_token":
                    break
                if error.code == "slow_down":
                    interval += 5
                elif error.code != "authorization_pending":
                    raise
        raise _too_late()

    def by_redirect(self, endpoint: str, port: int, *, open_browser: bool) -> SignIn:
        """A browser on another machine cannot reach the redirect, so the person may paste its address."""
        answers: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()

        def take(url: str) -> bool:
            answer = dict(parse_qsl(url.strip().partition("?")[2].partition("#")[0]))
            if is_ours := self.is_ours(answer):
                answers.put(answer)
            return is_ours

        with _listen(port, take) as server:
            redirect = f"http://127.0.0.1:{server.server_address[1]}/callback"
            page = self.page(endpoint, redirect)
            _in_background(server.serve_forever, 0.05)
            try:
                if open_browser:
                    self._tell(f"Sign in with your browser. If it does not open, go to:\n  {page}")
                    _in_background(webbrowser.open, page)
                else:
                    self._tell(f"Open this page on any device:\n  {page}")
                    self._tell("If it ends at a page that does not load, paste that page's address here.")
                    _in_background(self._read_pasted, take)
                answer = answers.get(timeout=_BROWSER_SECONDS)
            except queue.Empty:
                raise _too_late() from None
            finally:
                server.shutdown()
        return self.finish(answer, redirect)

    def page(self, endpoint: str, redirect: str) -> str:
        """Return where the browser begins the code flow."""
        query = {"client_id": self._sign_in.client_id, "response_type": "code", "redirect_uri": redirect}
        query |= self._request | {"state": self._state, "nonce": self._nonce}
        if "offline_access" in self._scopes:
            query["prompt"] = "consent"  # Without it, OIDC has the provider ignore that scope.
        return f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(query)}"

    def is_ours(self, answer: dict[str, str]) -> bool:
        return secrets.compare_digest(answer.get("state", "").encode(errors="replace"), self._state.encode())

    def finish(self, answer: dict[str, str], redirect: str) -> SignIn:
        """`answer` is the query that the browser came back with."""
        if answer.get("iss", self._sign_in.issuer) != self._sign_in.issuer:
            raise provider.unusable("the browser came back from another provider")
        if "error" in answer:
            raise provider.RefusalError(answer)
        reply = self._redeem(grant_type="authorization_code", code=answer.get("code", ""), redirect_uri=redirect)
        return provider.with_tokens(self._sign_in, reply, self._nonce)

    def _redeem(self, **grant: str) -> dict[str, Any]:
        return provider.post(self._sign_in, self._sign_in.token_endpoint, code_verifier=self.verifier, **grant)

    def _read_pasted(self, take: Callable[[str], bool]) -> None:
        # Unbuffered, since Python cannot exit while a thread holds the lock of sys.stdin.
        with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as lines:
            for line in lines:
                if take(line.decode(errors="replace")):
                    return
                if line.strip():
                    self._tell("That is not the end of this sign-in. Paste the whole address, from http://127.0.0.1.")


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode(errors="replace")).digest()).decode().rstrip("=")


def _listen(port: int, take: Callable[[str], bool]) -> ThreadingTCPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            with suppress(OSError):
                is_ours = take(self.path)
                self.send_response(200 if is_ours else 400)
                self.send_header("Content-Type", "text/plain")
                self.end_headers()
                self.wfile.write(b"Close this page, and return to the terminal." if is_ours else b"Not this sign-in.")

        def log_message(self, *_: Any, **__: Any) -> None:
            """The address holds the code."""

    class Server(ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True  # A browser opens connections that it never uses.

    try:
        return Server(("127.0.0.1", port), Handler)
    except OSError as error:
        raise BerthError(f"cannot listen on port {port}: {error.strerror}. Give another --port.", "BAD_PORT") from None


def _in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _too_late() -> AccessDeniedError:
    return AccessDeniedError('the sign-in was not finished in time. Run "berth login" again.', "SIGN_IN_EXPIRED")
