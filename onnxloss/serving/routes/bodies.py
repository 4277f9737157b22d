"""The bodies of requests. A field that is null counts as left out, and one that is not here is refused."""

import dataclasses
import re
import typing
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from onnxloss.options.reading import LabelKind
from onnxloss.options.scoring import ScoreOptions
from onnxloss.serving import limits
from onnxloss.serving.errors import HttpError

_Body = TypeVar("_Body", bound="Body")
Id = Annotated[int, Meta(ge=0, lt=2**31)]
_TopK = Annotated[int, Meta(ge=0, le=limits.TOP_K)]
_NewTokens = Annotated[int, Meta(ge=0, le=limits.NEW_TOKENS)]
_Stop = Annotated[str, Meta(max_length=1000)]
_Messages = Annotated[list[dict[str, Any]], Meta(min_length=1)]


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    # Options that we do not apply, with the values that ask for nothing.
    NOT_APPLIED: ClassVar[dict[str, list[Any]]] = {}

    model: Annotated[str, Meta(description="If given, it must be the name that /v1/models lists.")] | None = None


class Generating(Body, kw_only=True):
    NOT_APPLIED: ClassVar[dict[str, list[Any]]] = {
        "stream": [False],
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "min_p": [0],
        "logit_bias": [{}],
    }

    max_tokens: _NewTokens | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100, description="0 is greedy. Others scale prompt_logprobs too.")] = 1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1
    top_k: Annotated[int, Meta(ge=-1, description="0 and -1 keep every id.")] = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] = []
    prompt_logprobs: _TopK | None = None
    return_tokens_as_token_ids: bool = False
    user: Annotated[str, Meta(description="A label, which changes no reply.")] | None = None


class Completion(Generating, kw_only=True):
    NOT_APPLIED: ClassVar[dict[str, list[Any]]] = Generating.NOT_APPLIED | {"best_of": [1], "suffix": [""]}

    prompt: str | Annotated[list[str | Id | list[Id]], Meta(min_length=1)]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: _TopK | None = None


class ChatCompletion(Generating, kw_only=True):
    NOT_APPLIED: ClassVar[dict[str, list[Any]]] = Generating.NOT_APPLIED | {
        "echo": [False],
        "store": [False],
        "response_format": [{"type": "text"}],
    }

    messages: _Messages
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    max_completion_tokens: _NewTokens | None = None
    logprobs: bool = False
    top_logprobs: _TopK = 0


class Tokenize(Body, kw_only=True):
    prompt: str | None = None
    messages: _Messages | None = None
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body, kw_only=True):
    tokens: list[Id]


def _as_field(option: dataclasses.Field) -> tuple[str, Any, Any]:
    kind, flag = typing.get_args(option.type)
    return option.name, Annotated[kind, Meta(description=flag.help)], option.default


Score: Any = msgspec.defstruct(
    "Score",
    [
        ("texts", str | list[Any] | dict[str, Any]),
        ("contexts", list[Any] | None, None),
        ("labels", list[Any] | None, None),
        *map(_as_field, (*dataclasses.fields(ScoreOptions), *dataclasses.fields(LabelKind))),
    ],
    bases=(Body,),
    kw_only=True,
)


def read(content: bytes, kind: type[_Body], model_name: str) -> _Body:
    limits.check_structure(content)
    try:
        document = msgspec.json.decode(content, type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise HttpError(f"The body must be a JSON object in UTF-8: {error}.") from None
    given = {name: value for name, value in document.items() if value is not None}
    for name, value in given.items():
        if name not in kind.__struct_fields__ and not _asks_for_nothing(value, kind.NOT_APPLIED.get(name, [])):
            raise HttpError(
                f"This server does not apply {name!r:.80}. Leave it out.", name[:80], code="unsupported_parameter"
            )
    try:
        body = msgspec.convert({name: given[name] for name in given.keys() - kind.NOT_APPLIED.keys()}, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:at `\$\.|required field `)(\w+)", str(error))
        raise HttpError(f"{str(error).replace('`$.', '`'):.400}.", field and field[1]) from None
    if body.model and body.model != model_name:
        message = f"This server has only the model {model_name!r}, and not {body.model!r:.80}."
        raise HttpError(message, "model", status=404, code="model_not_found")
    return body


def _asks_for_nothing(value: Any, neutral: list[Any]) -> bool:
    return any(value == own and isinstance(value, bool) == isinstance(own, bool) for own in neutral)
