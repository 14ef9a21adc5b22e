"""Finds the API server and what proves who we are. Only this module imports the `kubernetes` package."""

import asyncio
import concurrent.futures
import hashlib
import os
import ssl
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from kubernetes.client import Configuration
from kubernetes.config import incluster_config, kube_config

from berth_connectors.kubernetes.client.kubeconfig import Context, find_files, read_context
from berth_connectors.kubernetes.client.proxies import choose_proxy
from berth_core.errors import InputError

_LOAD_SECONDS = 30
_REREAD_SECONDS = 60.0
_RENEW_AHEAD_SECONDS = 300.0
_POD_NAMESPACE_FILE = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace")
# The package's loaders have no annotations.
_kube_config: Any = kube_config
_incluster_config: Any = incluster_config


class Credentials(NamedTuple):
    server: str
    authorization: str
    tls: ssl.SSLContext
    tls_digest: bytes  # Equal for equal settings, so that a renewed token costs no connections.
    server_name: str | None
    proxy: str | None
    namespace: str
    renew_at: float  # Seconds since 1970.
    impersonation: tuple[tuple[str, str], ...] = ()  # Headers.

    def __repr__(self) -> str:
        return f"Credentials(server={self.server!r})"


async def load_credentials(kubeconfig: Path | None, context: str | None) -> Credentials:
    """Raise InputError if they cannot be had."""
    loaded: concurrent.futures.Future[Credentials] = concurrent.futures.Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            loaded.set_result(_load(kubeconfig, context))
        except Exception as error:
            loaded.set_exception(error)

    # An exec plugin may never return, and a pool's thread would then keep the process from ending.
    threading.Thread(target=load, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(loaded), _LOAD_SECONDS)
    except TimeoutError:
        raise InputError(
            f"the kubeconfig's exec plugin gave no answer in {_LOAD_SECONDS} s. Make sure that it needs no terminal."
        ) from None


def _load(kubeconfig: Path | None, context: str | None) -> Credentials:
    paths = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
    if not (files := find_files(paths)):
        if kubeconfig is None and context is None and _is_in_pod():
            return _load_in_pod()
        raise InputError(f"there is no kubeconfig at {paths}. Set the cluster's kubeconfig to the path of one.")
    try:
        with tempfile.TemporaryDirectory() as scratch:  # The loader writes embedded keys to files.
            return _load_context(paths, read_context(paths, files, context), scratch)
    except InputError:
        raise
    except OSError as error:
        problem = f"a certificate, key or file cannot be used ({error})"
    except Exception as error:
        # The loader's other messages quote whole entries, tokens included.
        is_safe = str(error).startswith("File does not exist")
        problem = str(error) if is_safe else "it is not YAML, or lacks a part that its context needs"
    raise InputError(f"the kubeconfig {paths} cannot be used: {problem}. Check it with `kubectl config view`.")


def _is_in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and os.path.exists(incluster_config.SERVICE_TOKEN_FILENAME)


def _load_in_pod() -> Credentials:
    settings = Configuration()
    try:
        _incluster_config.load_incluster_config(settings, try_refresh_token=False)
        namespace = _POD_NAMESPACE_FILE.read_text().strip() if _POD_NAMESPACE_FILE.exists() else ""
        return _assemble(settings, None, namespace, time.time() + _REREAD_SECONDS)
    except (_incluster_config.ConfigException, OSError) as error:
        raise InputError(
            f"this pod's service account cannot be used ({error}). Mount its token, or set kubeconfig."
        ) from None


def _load_context(paths: str, context: Context, scratch: str) -> Credentials:
    only = {
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": context.cluster}],
        "users": [{"name": "only", "user": context.user}],
    }
    # An exec plugin runs in the base path, where its command is found too.
    base_path = str(context.user_folder)
    loader = _kube_config.KubeConfigLoader(only, "only", config_base_path=base_path, temp_file_path=scratch)
    settings = Configuration()
    loader.load_and_set(settings)
    now = time.time()
    renew_at = now + _REREAD_SECONDS
    if plugin := context.user.get("exec"):
        if not (settings.api_key or settings.cert_file):  # The loader only logs such a failure.
            raise InputError(
                f'the exec plugin "{plugin.get("command")}" of the kubeconfig {paths} gave no credential. '
                "Run it by hand, as the user that Berth runs as."
            )
        lifetime = loader.expiry.timestamp() - now if hasattr(loader, "expiry") else float("inf")
        renew_at = now + max(lifetime - _RENEW_AHEAD_SECONDS, lifetime / 2, 1.0)
    credentials = _assemble(settings, context.cluster.get("proxy-url"), context.namespace, renew_at)
    return credentials._replace(impersonation=context.impersonation)


def _assemble(settings: Any, proxy: str | None, namespace: str | None, renew_at: float) -> Credentials:
    tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' own authorities would fail it, and kubectl takes them.
    if not settings.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    if settings.cert_file:
        tls.load_cert_chain(settings.cert_file, settings.key_file, password="")  # Never prompt.
    files = [Path(name).read_bytes() for name in (settings.ssl_ca_cert, settings.cert_file) if name]
    return Credentials(
        settings.host,
        settings.api_key.get("BearerToken", "").strip(),
        tls,
        hashlib.sha256(b"".join([bytes([settings.verify_ssl]), *files])).digest(),
        settings.tls_server_name,
        choose_proxy(settings.host, proxy),
        namespace or "default",
        renew_at,
    )
