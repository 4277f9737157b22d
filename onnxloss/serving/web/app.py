"""The routes, and the guards in front of them."""

import importlib.resources
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from onnxloss.serving.errors import HttpError
from onnxloss.serving.routes import about, bodies, completions, score
from onnxloss.serving.service import Service
from onnxloss.serving.web import exchange, openapi
from onnxloss.serving.web.guard import KeyGuard, SiteGuard

_POSTS: dict[str, tuple[exchange.Route, type[bodies.Body]]] = {
    "/v1/completions": (completions.complete, bodies.Completion),
    "/v1/chat/completions": (completions.chat, bodies.ChatCompletion),
    "/score": (score.score, bodies.Score),
    "/tokenize": (about.tokenize, bodies.Tokenize),
    "/detokenize": (about.detokenize, bodies.Detokenize),
}
_FACTS = {"/v1/models": about.models, "/tokenizer_info": about.tokenizer_info}
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def build(
    service: Service, threads: Executor, key: str | None, host_names: Collection[str], origins: Collection[str]
) -> ASGIApp:
    def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    routes = [Route(path, exchange.Exchange(service, threads, *own), methods=["POST"]) for path, own in _POSTS.items()]
    documents = {path: facts(service) for path, facts in _FACTS.items()}
    documents["/openapi.json"] = openapi.describe(_POSTS, _FACTS)
    routes += [_get(path, lambda own=document: JSONResponse(own)) for path, document in documents.items()]  # type: ignore[misc]
    routes += [_get("/health", Response), _get("/metrics", metrics)]
    routes += [_page_file(path, *own) for path, own in _PAGE_FILES.items()]

    app: ASGIApp = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    if key is not None:
        app = KeyGuard(app, key, open_paths={"/health", *_PAGE_FILES})
    if origins:  # a browser asks first, without the key
        app = CORSMiddleware(app, list(origins), ["GET", "POST"], ["*"], allow_private_network=True)
    return SiteGuard(app, host_names, origins)


def _get(path: str, respond: Callable[[], Response]) -> Route:
    async def endpoint(_: Request) -> Response:
        return respond()

    return Route(path, endpoint)


def _page_file(path: str, name: str, media_type: str) -> Route:
    content = (importlib.resources.files("onnxloss.serving") / "page" / name).read_bytes()
    return _get(path, lambda: Response(content, headers=_PAGE_HEADERS, media_type=media_type))


async def _no_such_route(request: Request, error: Any) -> Response:
    message = f"There is no route {request.method} {request.scope['path']!r:.80}. /openapi.json lists them."
    response = exchange.error_response(HttpError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response
