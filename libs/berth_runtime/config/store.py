"""Where the store is, and how much it takes."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from berth_core.model import MEMORY
from berth_core.syntax.quantities import parse_quantity
from berth_runtime.config.base import FilePath, Section

_BUCKET_URL = re.compile(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/(?!\.\.?(/|$))[A-Za-z0-9._-]+)*/?")


def _check_bucket(url: str) -> str:
    if not _BUCKET_URL.fullmatch(url):  # The text is not repeated, since it may hold a key.
        raise ValueError('write s3://BUCKET or s3://BUCKET/PREFIX, with only letters, digits, ".", "_" and "-"')
    return url.rstrip("/")


def _check_endpoint(url: str) -> str:
    parts = urlsplit(url)
    if "@" in url:
        raise ValueError("leave the key out of the address, and put it in credentialsFile")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[\s?#]", url):
        raise ValueError("this is not the address of a server; write https://HOST or http://HOST:PORT")
    return url.rstrip("/")


def _check_folder(value: object) -> object:
    if isinstance(value, str) and "://" in value:
        raise ValueError('this is a URL, not a folder; for S3, write "bucket: s3://BUCKET/PREFIX"')
    return value


Size = Annotated[int, BeforeValidator(lambda value: parse_quantity(MEMORY, value))]


class StoreSettings(Section):
    folder: Annotated[FilePath, BeforeValidator(_check_folder)] | None = None  # Left out, one in the state folder.
    keep_free: Size = 2**30
    bucket: Annotated[str, AfterValidator(_check_bucket)] | None = None
    endpoint: Annotated[str, AfterValidator(_check_endpoint)] | None = None
    region: str | None = None
    credentials_file: FilePath | None = None
    replaces: str | None = Field(default=None, min_length=1)  # The identity of a store whose files are given up.

    max_archive_size: Size = Field(default=20 * 2**30, gt=0)
    max_archive_entries: int = Field(default=200_000, ge=1, le=1_000_000)
    quota_per_user: Size = 100 * 2**30
    log_capacity: Size = 50 * 2**30
    result_seconds: float = Field(default=14 * 86_400, gt=0)

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if self.folder and self.bucket:
            raise ValueError("a store is a folder or a bucket; remove one of the two")
        if not self.bucket and (self.endpoint or self.region or self.credentials_file):
            raise ValueError("endpoint, region and credentialsFile are for S3; add bucket, or remove them")
        return self
