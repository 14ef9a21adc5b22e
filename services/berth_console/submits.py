"""The console's connections to the copies of Submit."""

import asyncio
import random
from typing import Any

import grpc
from cryptography import x509
from google.protobuf.message import Message

from berth._dialling import dial
from berth._endpoint import Endpoint, Trust, trusted_roots
from berth._errors import BerthError
from berth_console.api import Api, RefusalError
from berth_core.errors import InputError
from berth_runtime.config.schema import Config
from berth_runtime.rpc.addresses import dialable, is_loopback
from berth_runtime.rpc.tls import hosts_of

_ANSWER_SECONDS = 10


class Submits:
    def __init__(self, config: Config) -> None:
        if not config.services.submit:
            raise InputError("services.submit lists no address, so the console has nobody to ask. Add one.")
        self._config = config
        self._addresses = [dialable(address) for address in config.services.submit]
        random.shuffle(self._addresses)
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._trust: Trust | None = None
        self.renew()

    def renew(self) -> None:
        """Connect anew if the certificates have changed. Calls in progress keep their connection."""
        trust = _read_trust(self._config)
        if self._channels and trust == self._trust:
            return
        self._trust = trust
        for address in self._addresses:
            endpoint = Endpoint(address, "", None if _is_plain(self._config, address) else trust)
            self._channels[address] = dial(endpoint, grpc.aio.insecure_channel, grpc.aio.secure_channel)

    async def ask(self, request: Message, token: str = "", team: str = "") -> tuple[Api, Any]:
        """Return the API at the first copy that answers, and its answer."""
        if not ((token + team).isascii() and (token + team).isprintable()):
            raise RefusalError(401, "the token has characters that no token has; copy it again")
        refusal = RefusalError(503, "Berth does not answer")
        for address in list(self._addresses):
            api = Api(self._channels[address], token, team)
            try:
                return api, await asyncio.wait_for(api.call(request), _ANSWER_SECONDS)
            except RefusalError as error:
                if error.status != 503:
                    raise
                refusal = error
            except TimeoutError:
                pass
            self._addresses.sort(key=address.__eq__)
        raise refusal

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()


def _is_plain(config: Config, address: str) -> bool:
    return not config.tls and (is_loopback(dialable(address)) or config.allow_unencrypted_off_loopback)


def _read_trust(config: Config) -> Trust | None:
    """It reads certificates, and no key."""
    try:
        if not (files := config.tls):
            return None if all(_is_plain(config, each) for each in config.services.submit) else Trust(trusted_roots())
        shown = x509.load_pem_x509_certificate((files.public_cert or files.cert).read_bytes())
        name = next(iter(hosts_of(shown)), "localhost").replace("*", "any")
        return Trust(files.ca.read_bytes() + b"\n" + (trusted_roots() or b""), name)
    except (OSError, ValueError, BerthError) as error:
        raise InputError(f"cannot read the certificates by which the console knows Submit: {error}") from None
