"""The OIDC provider that people sign in with, and who among them belongs where."""

import ipaddress
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from berth_runtime.config.base import FilePath, Section, Text


def is_protected(url: str) -> bool:
    """Whether nobody on the way can change what is fetched from there."""
    parts = urlsplit(url)
    try:
        is_loopback = ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        is_loopback = parts.hostname == "localhost"
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and is_loopback))


def _check_issuer(url: str) -> str:
    if not is_protected(url) or urlsplit(url).port == 0 or re.search(r"[\s?#@]", url):
        raise ValueError("write the provider's issuer as https://HOST or https://HOST/PATH; http is for loopback only")
    if "/.well-known/" in url:
        raise ValueError('this is the address of a document; write the "issuer" that the document states')
    return url


def _with_openid(scopes: list[str]) -> list[str]:
    return list(dict.fromkeys(["openid", *" ".join(scopes).split()]))


_Word = Annotated[Text, Field(min_length=1)]
_Words = Annotated[list[_Word], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)]


class Oidc(Section):
    issuer: Annotated[str, AfterValidator(_check_issuer)]
    client_id: _Word
    public_client_secret: Text = Field(default="", repr=False)  # Whoever asks how to sign in is told it.
    scopes: Annotated[_Words, AfterValidator(_with_openid)] = ["openid", "email", "profile", "offline_access"]
    name_claim: _Word = "email"
    groups_claim: _Word = "groups"
    ca: FilePath | None = None


class Membership(Section):
    groups: _Words = []
    people: _Words = []
