"""The kinds of value, and the base class, that all parts of the configuration share."""

import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo
from pydantic.alias_generators import to_camel


def beside_the_file(path: Path, info: ValidationInfo) -> Path:
    """Only a relative path with no file needs the current folder, which may have been deleted."""
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / path.expanduser()).absolute()


def _check_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f'"{address}" is not an address; write HOST:PORT, such as 127.0.0.1:7443')
    return address


def _as_text(value: object) -> object:
    """YAML reads `tier: 1` and `spot: true` as a number and a truth value, but a label is always text."""
    return str(value).lower() if isinstance(value, bool | int) else value


FilePath = Annotated[Path, AfterValidator(beside_the_file)]
Address = Annotated[str, AfterValidator(_check_address)]
Addresses = Annotated[list[Address], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[Text, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$")]
Namespace = Annotated[Text, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")]
ObjectName = Annotated[Text, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, alias_generator=to_camel, allow_inf_nan=False, defer_build=True
    )


def _check_page_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[\s?#]", url):
        raise ValueError("this is not the address of a site; write http://HOST:PORT or https://HOST/PATH")
    if "@" in parts.netloc:
        raise ValueError("every user is shown this address, so leave the name and password out of it")
    return url.rstrip("/")


def _check_origin(url: str) -> str:
    """Return it as a browser writes it."""
    parts = urlsplit(url)
    if parts.path or not url.isascii():
        raise ValueError("write https://HOST or https://HOST:PORT, in ASCII and with no path")
    return url.lower().removesuffix(":443" if parts.scheme == "https" else ":80")


PageUrl = Annotated[str, AfterValidator(_check_page_url)]
Origin = Annotated[PageUrl, AfterValidator(_check_origin)]
