"""Serve a model until a signal comes. What is in flight then is finished first."""

import contextlib
import ipaddress
import os
import socket
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from onnxloss.errors import OnnxLossError, OnnxLossWarning
from onnxloss.jobs.load import load_model
from onnxloss.options.jobs import ServeJob
from onnxloss.options.models import LoadOptions
from onnxloss.options.serving import KEY_VARIABLE
from onnxloss.progress import status
from onnxloss.serving import limits
from onnxloss.serving.service import Service
from onnxloss.serving.web import app

_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, so that none is closed just as it is used


def run(model_name: str, job: ServeJob, announce: Callable[[dict[str, object]], None]) -> None:
    """`announce` is called once clients can connect."""
    key = _key(job)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(job, has_key=key is not None))
        model = load_model(model_name, job.part(LoadOptions))
        if (job.max_length or 0) > (context_length := model.engine.facts.context_length or job.max_length or 0):
            raise OnnxLossError(f"--max-length is past the model's context length. Use {context_length:,} or less.")
        model.tokenizer  # noqa: B018  (a damaged one is refused now)
        threads = stack.enter_context(ThreadPoolExecutor(limits.REQUESTS))
        service = Service(model, job.name or model_name, job.cache_bytes, job.max_length)
        stack.callback(service.close)

        address, port = listener.getsockname()[:2]
        own_names = [] if _is_loopback(address) else [socket.gethostname()]
        config = uvicorn.Config(
            app.build(service, threads, key, [job.host, *own_names, *job.trusted_host], job.origins),
            http="h11",  # which limits the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        cache = f"a cache of {service.cache_bytes / 2**20:,.0f} MB" if service.cache_bytes else "no cache"
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        warnings.simplefilter("ignore", OnnxLossWarning)  # they may quote a client's text, and its reply has them
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has finished
            status.info("Serving %s at %s, with %s. Ctrl-C stops it.", service.name, url, cache)
            announce({"name": service.name, "url": url, "cache_bytes": service.cache_bytes})
            uvicorn.Server(config).run([listener])
    status.info("Stopped.")


def _key(job: ServeJob) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if job.api_key is None else job.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise OnnxLossError(
            "The key is empty, or cannot be sent in a header. Use letters, digits and punctuation, or leave out "
            f"--api-key and {KEY_VARIABLE}."
        )
    return key


def _listen(job: ServeJob, has_key: bool) -> socket.socket:
    """Before the model loads, so that a port in use costs no wait."""
    try:
        found = socket.getaddrinfo(job.host or None, job.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(found, key=lambda own: own[0] != socket.AF_INET)
        if not has_key and not _is_loopback(str(address[0])):
            raise OnnxLossError(
                f"On {job.host!r}, other machines could call the server, so it needs a key. Set {KEY_VARIABLE}, or "
                "pass --api-key."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OnnxLossError(
            f"Cannot listen on {job.host}, port {job.port}: {error}. Pass another --host or --port."
        ) from error
    # Connections inherit these. The second drops a client that takes no data, which would else hold up the end.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.SECONDS_TO_WAIT * 1000)
    return listener


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
