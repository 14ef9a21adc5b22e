"""Runs the console as a service."""

import asyncio
import contextlib
import logging
import ssl
from importlib.metadata import version

from aiohttp import web

from berth_console.app import make_app
from berth_console.door import people, sign_in
from berth_console.door.guard import guard
from berth_console.door.sessions import SESSIONS, Sessions
from berth_console.submits import Submits
from berth_console.visit import ADMIT
from berth_core.errors import InputError
from berth_runtime.config.schema import Tls
from berth_runtime.rpc.addresses import is_loopback
from berth_runtime.server.grpc_server import answering_probes
from berth_runtime.service import Service

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.2  # Live pages never finish by themselves.
_RENEW_SECONDS = 10


async def serve(service: Service) -> None:
    config, url = service.config, service.config.console_url or ""
    files = config.tls if url.startswith("https:") and not is_loopback(service.listen) else None
    context = _load_certificate(files) if files else None
    async with contextlib.AsyncExitStack() as stack:
        submits = Submits(config)
        stack.push_async_callback(submits.close)
        try:
            sessions = Sessions(service.state.path / "console", submits, url)
        except OSError as error:
            raise InputError(f"cannot keep sessions in {service.state.path}: {error.strerror}") from None
        # No access log, since an address may hold a code that signs in.
        runner = web.AppRunner(with_door(sessions), access_log=None, shutdown_timeout=_DRAIN_SECONDS)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host, _, port = service.listen.rpartition(":")
        try:
            await web.TCPSite(runner, host.strip("[]"), int(port), ssl_context=context).start()
        except OSError:
            raise InputError(
                f"cannot listen on {service.listen}. Stop what is using it, or choose another with --listen."
            ) from None
        await stack.enter_async_context(answering_probes(service))
        log.info("Berth %s serves the console on %s", version("berth-scheduler"), service.listen)
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            try:
                submits.renew()
                if files and context:
                    _load_certificate(files)  # A pair that does not match would spoil the context in use.
                    _load_certificate(files, context)
            except InputError as error:
                log.error("keeping the certificates that are in use, since the new files will not do: %s", error)


def with_door(sessions: Sessions) -> web.Application:
    app = make_app()
    app[SESSIONS], app[ADMIT] = sessions, sessions.admit
    app.middlewares.insert(0, guard)
    app.add_routes([*sign_in.routes, *people.routes])
    return app


def _load_certificate(files: Tls, context: ssl.SSLContext | None = None) -> ssl.SSLContext:
    if not (files.public_cert and files.public_key):
        raise InputError('off loopback, the console shows tls.publicCert. Set it and publicKey as "berth certs" says.')
    context = context or ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(files.public_cert, files.public_key, password="")
    except OSError as error:
        raise InputError(f"cannot use {files.public_cert} with the key {files.public_key}: {error}") from None
    return context
