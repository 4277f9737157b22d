"""The OpenAPI document. The schemas of requests come from the very types that check them."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from onnxloss.serving.routes.bodies import Body
from onnxloss.version import VERSION

_NULL = {"type": "null"}


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _Ranked(msgspec.Struct):
    logprob: float
    rank: int
    decoded_token: str


class _TextLogprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class _TextChoice(msgspec.Struct):
    index: int
    text: str
    logprobs: _TextLogprobs | None
    finish_reason: str
    prompt_logprobs: list[dict[str, _Ranked] | None] | None


class _Alternative(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]


class _ChatToken(_Alternative):
    top_logprobs: list[_Alternative]


class _ChatChoice(msgspec.Struct):
    index: int
    message: dict[str, str]
    logprobs: dict[str, list[_ChatToken]] | None
    finish_reason: str


class _Generated(msgspec.Struct):
    id: str
    object: str
    created: int
    model: str
    usage: _Usage
    notices: list[dict[str, Any]]


class _CompletionReply(_Generated):
    choices: list[_TextChoice]


class _ChatReply(_Generated):
    choices: list[_ChatChoice]
    prompt_logprobs: list[dict[str, _Ranked] | None] | None


class _ScoreReply(msgspec.Struct):
    results: list[dict[str, Any]]  # a classifier's have other fields than a language model's


class _TokenizeReply(msgspec.Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class _DetokenizeReply(msgspec.Struct):
    prompt: str


class _Error(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class _ErrorReply(msgspec.Struct):
    error: _Error


_REPLIES = {
    "/v1/completions": _CompletionReply,
    "/v1/chat/completions": _ChatReply,
    "/score": _ScoreReply,
    "/tokenize": _TokenizeReply,
    "/detokenize": _DetokenizeReply,
}


def describe(posts: Mapping[str, tuple[Callable, type[Body]]], gets: Mapping[str, Callable]) -> dict[str, Any]:
    types = [_ErrorReply, *_REPLIES.values(), *(body for _, body in posts.values())]
    references, schemas = msgspec.json.schema_components(
        types, schema_hook=lambda _: {"type": "array"}, ref_template="#/components/schemas/{name}"
    )
    reference_to = dict(zip(types, references, strict=True))

    def as_json(description: str, schema: Any) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    def operation(summary: str | None, success: dict[str, Any]) -> dict[str, Any]:
        return {
            "summary": summary,
            "responses": {"200": success, "default": as_json("An error", reference_to[_ErrorReply])},
        }

    paths = {
        path: {"get": operation(own.__doc__, as_json("The facts", {"type": "object"}))} for path, own in gets.items()
    }
    paths["/health"] = {"get": operation("Whether the server is up.", {"description": "It is"})}
    in_text = {"description": "The figures", "content": {"text/plain": {}}}
    paths["/metrics"] = {"get": operation("Figures for Prometheus.", in_text)}
    for path, (route, body) in posts.items():
        _admit_what_asks_for_nothing(schemas[reference_to[body]["$ref"].rpartition("/")[2]], body)
        post = operation(route.__doc__, as_json("The reply", reference_to[_REPLIES[path]]))
        paths[path] = {"post": post | {"requestBody": as_json("The request", reference_to[body]) | {"required": True}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "onnxloss", "version": VERSION},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def _admit_what_asks_for_nothing(schema: dict[str, Any], body: type[Body]) -> None:
    """As `bodies.read` does."""
    properties = schema["properties"]
    for name in properties.keys() - schema["required"]:
        properties[name] = {"anyOf": [properties[name], _NULL]}
    properties |= {name: {"enum": [*values, None]} for name, values in body.NOT_APPLIED.items()}
    schema["additionalProperties"] = _NULL
