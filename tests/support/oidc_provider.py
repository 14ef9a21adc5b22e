"""A real OpenID Connect provider on loopback, oidc-provider from `make tools`, and a browser that walks its pages."""

import base64
import hashlib
import html
import json
import re
import secrets
import subprocess
import time
import urllib.parse
import urllib.request
from collections import Counter
from pathlib import Path

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.kubernetes.programs import PROJECT, find
from tests.support.programs import skip_without

INSTALLED = PROJECT / ".tools" / "oidc-provider"
CLIENT, OTHER_CLIENT = "berth", "another-program"


class OidcProvider:
    """A context manager. Any name signs in, as the `sub` and `preferred_username` NAME and the email NAME@example.org.

    The settings, which `set` changes while it runs: `groups` maps names to lists; `token_seconds` limits ID tokens;
    `device_flow` offers that flow; `device_code_seconds` limits it; `down` answers every request with status 503.
    With a `secret`, clients must send it. Each refresh token works once, and a second use revokes the whole sign-in.
    """

    def __init__(self, **settings):
        self._keys = []
        self._settings = {
            "clients": [CLIENT, OTHER_CLIENT],
            "groups": {},
            "token_seconds": 3600,
            "device_flow": True,
            "device_code_seconds": 600,
            "down": False,
            "secret": "",
        } | settings

    def __enter__(self):
        skip_without("node")
        if not (INSTALLED / "node_modules").is_dir():
            pytest.skip("oidc-provider is not installed; run `make tools`")
        command = [find("node"), "--input-type=module", "--eval", Path(__file__).with_suffix(".mjs").read_text()]
        self._process = subprocess.Popen(
            command, cwd=INSTALLED, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.issuer = next(line for line in self._process.stdout if line.startswith("http://")).strip()
        self.rotate_keys()
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    def set(self, **settings):
        assert settings.keys() <= self._settings.keys()
        self._settings |= settings
        keys = [jwt.algorithms.RSAAlgorithm.to_jwk(key, as_dict=True) | {"kid": name} for name, key in self._keys]
        for key in keys:
            del key["key_ops"]
        body = json.dumps(self._settings | {"keys": keys}).encode()
        _opener().open(f"{self.issuer}/control", body, timeout=30).close()

    def rotate_keys(self, keep_old=False):
        """Sign with a new key from now on."""
        new = (secrets.token_hex(8), rsa.generate_private_key(65537, 2048))
        self._keys = [new, *(self._keys if keep_old else [])]
        self.set()

    def requests(self):
        """How often each path was asked for, such as /jwks or /token."""
        with _opener().open(f"{self.issuer}/control", timeout=30) as reply:
            return Counter(json.load(reply))

    def sign_in(self, name, client=CLIENT):
        """Go through the code flow, and return the provider's reply, with `id_token` and `refresh_token`."""
        verifier = secrets.token_urlsafe(48)
        common = {"client_id": client, "redirect_uri": "http://127.0.0.1/callback"}
        query = common | {
            "response_type": "code",
            "scope": "openid email profile groups offline_access",
            "prompt": "consent",
            "code_challenge_method": "S256",
            "code_challenge": base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"="),
        }
        back = self.browse(f"{self.issuer}/auth?{urllib.parse.urlencode(query)}", name, come_back=False)
        code = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(back).query))["code"]
        form = common | {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
        with _opener().open(f"{self.issuer}/token", urllib.parse.urlencode(form).encode(), timeout=30) as reply:
            return json.load(reply)

    def signed(self, name, **claims):
        """Return a token under the provider's key with claims that it would not issue. None leaves a claim out."""
        now = int(time.time())
        usual = {"iss": self.issuer, "aud": CLIENT, "sub": name, "iat": now, "exp": now + 600}
        person = {"preferred_username": name, "email": f"{name}@example.org", "email_verified": True}
        claims = usual | person | {"groups": self._settings["groups"].get(name, [])} | claims
        kid, key = self._keys[0]
        return jwt.encode({k: v for k, v in claims.items() if v is not None}, key, "RS256", {"kid": kid})

    def browse(self, url, name, *, agree=True, come_back=True):
        """Open `url` and fill in each form as `name`. Return the last page's text.

        Without `come_back`, stop at the redirect that leaves the provider, and return its address.
        """
        browser, form = _opener(urllib.request.HTTPCookieProcessor(), _Stay()), None
        for _ in range(30):
            if not come_back and not url.startswith(f"{self.issuer}/"):
                return url
            assert urllib.parse.urlsplit(url).hostname == "127.0.0.1", url
            with browser.open(url, form and urllib.parse.urlencode(form).encode(), timeout=30) as reply:
                page, location = reply.read().decode(), reply.headers["Location"]
            action = re.search(r'<form[^>]* action="([^"]*)"', page)
            if location:
                url, form = urllib.parse.urljoin(url, location), None
            elif not action or 'type="text" name="user_code"' in " ".join(page.split()):
                return page
            elif not agree and 'name="login"' in page:
                url, form = urllib.parse.urljoin(url, re.search(r'href="([^"]*/abort)"', page)[1]), None
            else:
                hidden = re.findall(r'<input type="hidden" name="([^"]*)" value="([^"]*)"', page)
                form = {key: html.unescape(value) for key, value in hidden}
                form |= {"login": name, "password": "any"} if 'name="login"' in page else {}
                url = urllib.parse.urljoin(url, html.unescape(action[1]))
        raise AssertionError(f"the provider's pages go round in a circle, at {url}")


class _Stay(urllib.request.HTTPErrorProcessor):
    """Hands back redirects and error pages as they are."""

    def http_response(self, request, response):
        return response


def _opener(*handlers):
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), *handlers)
