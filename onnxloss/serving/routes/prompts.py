"""From a body's `prompt` or `messages` to token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss import notices
from onnxloss.scoring.chat import conversations
from onnxloss.scoring.chat.conversations import BadConversationError
from onnxloss.scoring.text import unread
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.serving import limits
from onnxloss.serving.errors import HttpError
from onnxloss.serving.routes import bodies
from onnxloss.serving.service import Service


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    text: str | None = None  # these two are None for a prompt that was given as ids
    tokens: Tokens | None = None


def of_completion(service: Service, body: bodies.Completion) -> list[Prompt]:
    given: Any = body.prompt
    is_one = isinstance(given, str) or all(isinstance(item, int) for item in given)
    listed = [given] if is_one else given
    if any(isinstance(item, int) for item in listed):
        raise HttpError("prompt must be a text, a list of ids, or a list of those.", "prompt")
    limits.refuse_past(limits.ROWS, len(listed) * body.n, "texts")
    prompts, token_count = [], 0
    for index, item in enumerate(listed):
        if isinstance(item, str):
            prompts.append(_of_text(service, item, body.add_special_tokens, "prompt"))
        else:
            prompts.append(Prompt(checked_ids(item, _id_count(service), "prompt")))
        if not len(prompts[-1].ids):
            raise HttpError(f"The prompt at index {index} has no tokens.", "prompt")
        token_count += len(prompts[-1].ids) * body.n
        limits.refuse_past(limits.TOKENS, token_count, "tokens")
    return prompts


def of_chat(service: Service, body: bodies.ChatCompletion) -> Prompt:
    prompt = _of_text(service, render(service.model.tokenizer, body), body.add_special_tokens, "messages")
    if not len(prompt.ids):
        raise HttpError("The chat template writes nothing for these messages.", "messages")
    limits.refuse_past(limits.TOKENS, len(prompt.ids) * body.n, "tokens")
    return prompt


def render(tokenizer: Tokenizer, body: bodies.ChatCompletion | bodies.Tokenize) -> str:
    if body.continue_final_message and body.add_generation_prompt:
        message = "add_generation_prompt and continue_final_message contradict each other. Keep one."
        raise HttpError(message, "continue_final_message")
    for name in {"chat_template", "messages", "add_generation_prompt"} & body.chat_template_kwargs.keys():
        raise HttpError(f"chat_template_kwargs cannot set {name}. Leave it out.", "chat_template_kwargs")
    template = tokenizer.chat_template
    try:
        chat = conversations.read(
            body.messages, {"tools": body.tools, "chat_template_kwargs": body.chat_template_kwargs}
        )
        template.refuse_unknown_roles(chat.messages, chat.variables)
        if body.continue_final_message:
            return template.render_unfinished(chat.messages, chat.variables)
        return template.render(chat.messages, chat.variables, generation_prompt=body.add_generation_prompt is not False)
    except BadConversationError as error:
        raise HttpError(f"In the conversation, {error}.", "messages") from None


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Tokens:
    return tokenizer.encode(text) if add_special_tokens else tokenizer.split(text)


def checked_ids(ids: Sequence[int], id_count: int, param: str) -> np.ndarray:
    if (largest := max(ids, default=0)) >= id_count:
        raise HttpError(f"{param} has the id {largest}, and the vocabulary has {id_count:,} ids, from 0.", param)
    return np.array(ids, np.int32)


def too_long(service: Service, length: str, param: str, fix: str) -> HttpError:
    """Clients look for these first words."""
    message = f"This model's maximum context length is {service.max_length} tokens, and {length}. {fix}."
    if service.max_length < (service.model.engine.facts.context_length or np.inf):
        message += " The server's --max-length can raise that limit."
    return HttpError(message, param, code="context_length_exceeded")


def _of_text(service: Service, text: str, add_special_tokens: bool, param: str) -> Prompt:
    tokenizer = service.model.tokenizer
    if len(text) > service.max_length and limits.has_more_tokens(service.max_length, tokenizer, text):
        raise too_long(service, "a prompt has more", param, "Shorten it, or use /score, which reads it in windows")
    tokens = encode(tokenizer, text, add_special_tokens)
    for notice in unread.count(tokenizer, text, tokens).notices:
        notices.tell(notice.kind, notice.message)
    return Prompt(tokens.ids, text, tokens)


def _id_count(service: Service) -> int:
    facts = service.model.engine.facts
    return min(facts.vocab_size, facts.input_vocab_size)
