"""Blobs as the objects of an S3 bucket."""

import configparser
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError
from obstore.store import S3Store

from berth_core.errors import UnavailableError
from berth_runtime.blobs.interface import StoreFullError, checked, missing
from berth_runtime.config.store import StoreSettings

if TYPE_CHECKING:
    from obstore import GetOptions
    from obstore.store import S3Config, S3Credential

# With none of these, the library would ask the machine's metadata address, and hang where there is none.
_KEY_VARIABLES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_METADATA_ENDPOINT",),
)
_WRONG_KEY = "its server does not accept the key. Check store.credentialsFile, or Submit's AWS_ variables"
_WRONG_REGION = "it is in another region. Check store.region"
_CAUSES = {
    "NoSuchBucket": "there is no such bucket. Make it, or mend store.bucket",
    "InvalidAccessKeyId": _WRONG_KEY,
    "SignatureDoesNotMatch": _WRONG_KEY,
    "ExpiredToken": _WRONG_KEY,
    "InvalidToken": _WRONG_KEY,
    "AccessDenied": "access is denied. The key needs the rights to list, get, put and delete its objects",
    "AuthorizationHeaderMalformed": _WRONG_REGION,
    "PermanentRedirect": _WRONG_REGION,
    "RequestTimeTooSkewed": "its server's clock differs from Submit's. Set both by NTP",
}


class BucketBlobs:
    def __init__(self, settings: StoreSettings) -> None:
        assert settings.bucket
        self.place = settings.bucket
        self._settings = settings
        self._store: S3Store | None = None

    async def put(self, key: str, data: bytes) -> None:
        with self._using() as store:
            await store.put_async(checked(key), data, use_multipart=False)

    async def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        options: GetOptions = {}
        if length is not None:
            options["range"] = (offset, offset + max(length, 1))
        elif offset:
            options["range"] = {"offset": offset}
        with self._using() as store:
            try:
                found = await store.get_async(checked(key), options=options)
                return bytes(await found.bytes_async())[:length]
            except (BaseError, FileNotFoundError) as error:
                if _code(error) == "NoSuchKey":
                    raise missing(key) from None
                if _status(error) == "416":  # It starts past the end.
                    return b""
                raise

    async def delete(self, keys: Iterable[str]) -> None:
        if paths := [checked(key) for key in keys]:
            with self._using() as store:
                await store.delete_async(paths)

    @contextlib.contextmanager
    def _using(self) -> Iterator[S3Store]:
        try:
            self._store = self._store or self._connect()
            yield self._store
        except (BaseError, OSError) as error:
            self._store = None  # So that a key which was replaced is read again.
            # Only the code is passed on: the server's own words may hold parts of the key, and users read these.
            code, status = _code(error), _status(error)
            if status == "507" or re.search("Quota|StorageFull|Insufficient", code):
                raise StoreFullError(f"its bucket takes no more ({code or status})") from None
            if code in _CAUSES:
                cause = _CAUSES[code]
            elif status:
                cause = f"its server answered {f'{status} {code}'.strip()}. Check store.endpoint, and the server's log"
            else:
                cause = "its server cannot be reached. Check store.endpoint, its certificate and the network"
            raise self._unusable(cause) from None

    def _connect(self) -> S3Store:
        settings, key = self._settings, None
        if settings.credentials_file:
            key = self._read_key(settings.credentials_file)
        elif not any(all(map(os.environ.get, names)) for names in _KEY_VARIABLES):
            raise self._unusable(
                "there is no key. Set store.credentialsFile, or give Submit AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        config: S3Config = {}
        if settings.region:
            config["region"] = settings.region
        if settings.endpoint:
            config["aws_endpoint_url_s3"] = settings.endpoint  # Of its two names, the one that wins over variables.
        bucket, _, prefix = self.place.removeprefix("s3://").partition("/")
        return S3Store(
            bucket,
            prefix=prefix or None,
            config=config,
            credential_provider=(lambda: key) if key else None,
            client_options={"allow_http": True, "connect_timeout": "3s", "timeout": "30s"},
            # Callers repeat for longer, and must hear soon what the trouble is.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
        )

    def _read_key(self, path: Path) -> "S3Credential":
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read_string(path.read_text("utf-8-sig"))
            names = parser.sections()
            profile = parser[names[0] if len(names) == 1 else os.environ.get("AWS_PROFILE", "default")]
            parts = [profile["aws_access_key_id"], profile["aws_secret_access_key"], profile.get("aws_session_token")]
            if all(re.fullmatch("[!-~]+", part) for part in parts if part is not None):  # They go into headers.
                return {
                    "access_key_id": profile["aws_access_key_id"],
                    "secret_access_key": profile["aws_secret_access_key"],
                    "token": parts[2],
                    "expires_at": None,
                }
        except OSError as error:
            raise self._unusable(f"cannot read store.credentialsFile {path}: {error.strerror}") from None
        except (configparser.Error, KeyError, UnicodeError):
            pass  # Its text would quote the file.
        raise self._unusable(
            f'{path} holds no key. Write the lines "[default]", "aws_access_key_id = ..." and '
            '"aws_secret_access_key = ..."'
        )

    def _unusable(self, cause: str) -> UnavailableError:
        return UnavailableError(f"the store's bucket {self.place} cannot be used: {cause}")


def _code(error: Exception) -> str:
    return found[1] if (found := re.search(r"<Code>(\w{1,60})</Code>", str(error))) else ""


def _status(error: Exception) -> str:
    return found[1] if (found := re.search(r"status(?: code)?: (\d{3})", str(error))) else ""
