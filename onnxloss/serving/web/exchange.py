"""One POST request, from its body to its reply. Its route runs in a thread, which waits there for the model."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from onnxloss.serving import errors, limits
from onnxloss.serving.errors import ABANDONED, HttpError
from onnxloss.serving.routes import bodies, replies
from onnxloss.serving.service import Service, Visit

Route = Callable[[Visit, Any], Any]  # from a body to a reply
Chunks = Iterator[tuple[bytes, bool]]

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def error_response(error: HttpError) -> Response:
    return JSONResponse(error.body, error.status, _HEADERS_BY_STATUS.get(error.status))


class Exchange:
    def __init__(self, service: Service, threads: Executor, route: Route, body_type: type[bodies.Body]) -> None:
        self._service, self._threads, self._route, self._body_type = service, threads, route, body_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, metrics = time.monotonic(), self._service.metrics
        try:
            with self._service.visit() as visit:
                content = await self._read(Request(scope, receive), visit)
                status = await self._answer(visit, self._chunks(visit, content), receive, send)
        except HttpError as error:
            status = error.status
            await error_response(error)(scope, receive, send)
        metrics.requests.labels(scope["path"], status).inc()
        metrics.seconds.labels(scope["path"]).observe(time.monotonic() - started)

    async def _read(self, request: Request, visit: Visit) -> bytes:
        limits.refuse_past(limits.BODY_BYTES, int(request.headers.get("content-length", 0)), "bytes")
        content = bytearray()
        try:
            async with asyncio.timeout(limits.SECONDS_TO_WAIT):
                async for part in request.stream():
                    content += part
                    limits.refuse_past(limits.BODY_BYTES, len(content), "bytes")
                    self._service.hold(visit, len(part) * limits.BYTES_OF_A_BODY_BYTE)
        except TimeoutError:
            raise HttpError(f"The body did not arrive within {limits.SECONDS_TO_WAIT} seconds.", status=408) from None
        except ClientDisconnect:
            raise HttpError("The body was cut short.", status=ABANDONED) from None
        return bytes(content)

    def _chunks(self, visit: Visit, content: bytes) -> Chunks:
        """All the work is done for the first."""
        try:
            with self._service.model.gathering():
                reply = self._route(visit, bodies.read(content, self._body_type, self._service.name))
            yield from replies.chunks(reply)
        except GeneratorExit:
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            raise errors.for_the_client(error) from None

    async def _answer(self, visit: Visit, chunks: Chunks, receive: Receive, send: Send) -> int:
        """Returns the status. It raises `HttpError` only if nothing has been sent."""
        loop = asyncio.get_running_loop()
        has_left = asyncio.ensure_future(receive())  # after the body, nothing comes but that news
        has_left.add_done_callback(lambda _: visit.abandon())
        try:
            chunk, has_more = await loop.run_in_executor(self._threads, next, chunks)
            headers = [(b"content-type", b"application/json")]
            headers += [] if has_more else [(b"content-length", b"%d" % len(chunk))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            with contextlib.suppress(TimeoutError, HttpError):
                while not has_left.done():
                    async with asyncio.timeout(limits.SECONDS_TO_WAIT):
                        await send({"type": "http.response.body", "body": chunk, "more_body": has_more})
                    if not has_more:
                        return 200
                    chunk, has_more = await loop.run_in_executor(self._threads, next, chunks)
            return ABANDONED
        finally:
            has_left.cancel()
