"""OpenAI's two routes, with vLLM's `prompt_logprobs`."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxloss import notices
from onnxloss.scoring.tasks.task import GENERATION
from onnxloss.scoring.text.tokenizer import NoTokenizer, Tokenizer
from onnxloss.serving import limits
from onnxloss.serving.errors import HttpError
from onnxloss.serving.routes import bodies, choices, prompts, spelling
from onnxloss.serving.routes.choices import Choice, Figures, Wishes
from onnxloss.serving.routes.replies import Lazy
from onnxloss.serving.service import Visit

_DEFAULT_MAX_TOKENS = 16
_IMPOSSIBLE = -9999.0  # what both write for a probability of 0, since JSON has no infinity


def complete(visit: Visit, body: bodies.Completion) -> Lazy:
    """Log-probabilities of prompts, and the text that follows them."""
    _refuse_other_tasks(visit)
    if body.stop:
        visit.tokenizer.ensure_reads_text()
    if isinstance(visit.tokenizer, NoTokenizer):
        body.return_tokens_as_token_ids = True
    wishes = Wishes(body.max_tokens, _DEFAULT_MAX_TOKENS, body.logprobs, body.echo)
    answered = choices.answer(visit, prompts.of_completion(visit.service, body), body, wishes)
    written = (_text_choice(visit.tokenizer, body, index, choice) for index, choice in enumerate(answered))
    return _reply(visit, "cmpl", "text_completion", answered, body.n, choices=written)


def chat(visit: Visit, body: bodies.ChatCompletion) -> Lazy:
    """The same for a conversation, in the model's chat template."""
    _refuse_other_tasks(visit)
    if body.tools and body.tool_choice is None:
        message = 'This server puts tools into the prompt, but parses no calls. Set tool_choice to "none".'
        raise HttpError(message, "tool_choice", code="unsupported_parameter")
    if body.top_logprobs and not body.logprobs:
        raise HttpError("top_logprobs needs logprobs to be true.", "top_logprobs")
    most_new = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(most_new) > 1:
        raise HttpError("max_tokens and max_completion_tokens differ. Keep one.", "max_tokens")
    wishes = Wishes(next(iter(most_new), None), limits.NEW_TOKENS, body.top_logprobs if body.logprobs else None)
    answered = choices.answer(visit, [prompts.of_chat(visit.service, body)], body, wishes)
    written = (_chat_choice(visit.tokenizer, body, index, choice) for index, choice in enumerate(answered))
    of_prompt = _prompt_logprobs(visit.tokenizer, body, answered[0])
    return _reply(visit, "chatcmpl", "chat.completion", answered, body.n, choices=written, prompt_logprobs=of_prompt)


def _refuse_other_tasks(visit: Visit) -> None:
    task = visit.service.model.engine.task
    if GENERATION not in task.takes:
        raise HttpError(f"This is {task.title}, which does not predict a prompt's next token. Use /score.")


def _reply(visit: Visit, prefix: str, kind: str, answered: Sequence[Choice], n: int, **fields: Any) -> Lazy:
    prompt_tokens = sum(len(choice.prompt.ids) for choice in answered[::n])
    new_tokens = sum(len(choice.text.new_ids) for choice in answered)
    return Lazy(
        id=f"{prefix}-{uuid.uuid4().hex}",
        object=kind,
        created=int(time.time()),
        model=visit.service.name,
        **fields,
        usage={
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
        },
        notices=notices.so_far(),
    )


def _text_choice(tokenizer: Tokenizer, body: bodies.Completion, index: int, choice: Choice) -> Lazy:
    spelt = spelling.of(tokenizer, choice)
    whole = spelt.prompt.followed_by(spelt.new)
    logprobs = None
    if body.logprobs is not None:
        shown = slice(0 if body.echo else len(choice.prompt.ids), None)  # as at OpenAI, offsets count the prompt anyway
        ids, tokens = choice.text.ids[shown], whole.tokens[shown]
        if body.return_tokens_as_token_ids:
            tokens = list(map(_by_id, ids))

        def figures() -> Iterator[Figures | None]:
            return itertools.chain(_echoed(choice, body.logprobs or 0) if body.echo else (), choice.new_figures)

        tops = zip(ids, tokens, figures(), strict=True)
        logprobs = Lazy(
            tokens=tokens,
            token_logprobs=[own and _finite(own.log_prob) for own in figures()],
            top_logprobs=(own and _top_by_name(tokenizer, body, token_id, token, own) for token_id, token, own in tops),
            text_offset=whole.offsets[shown],
        )
    return Lazy(
        index=index,
        text=whole.text if body.echo else spelt.new.text,
        logprobs=logprobs,
        finish_reason=spelt.finish_reason,
        prompt_logprobs=_prompt_logprobs(tokenizer, body, choice),
    )


def _echoed(choice: Choice, top_k: int) -> Iterator[Figures | None]:
    yield None
    if values := choice.echoed:
        yield from map(
            Figures, values["log_prob"].tolist(), values["top_ids"][:, :top_k], values["top_log_probs"][:, :top_k]
        )


def _top_by_name(
    tokenizer: Tokenizer, body: bodies.Generating, own_id: int, own_name: str, figures: Figures
) -> dict[str, float]:
    """Best first, and then the real token if it is not among them. An id whose text is taken goes by its number."""
    top = {}
    for token_id, log_prob in _alternatives(figures.top_ids, figures.top_log_probs):
        name = _name(tokenizer, body, token_id)
        if token_id == own_id:
            name = own_name
        elif name == own_name or name in top:
            name = _by_id(token_id)
        top[name] = log_prob
    return top | {own_name: _finite(figures.log_prob)}


def _chat_choice(tokenizer: Tokenizer, body: bodies.ChatCompletion, index: int, choice: Choice) -> Lazy:
    spelt = spelling.of(tokenizer, choice)

    def entry(token_id: int, text: str, log_prob: float) -> dict[str, Any]:
        token = _by_id(token_id) if body.return_tokens_as_token_ids else text
        return {"token": token, "logprob": log_prob, "bytes": list(tokenizer.bytes_of(token_id))}

    def with_top(token_id: int, text: str, figures: Figures) -> dict[str, Any]:
        alternatives = _alternatives(figures.top_ids, figures.top_log_probs)
        top = [entry(other_id, tokenizer.text_of(other_id), log_prob) for other_id, log_prob in alternatives]
        return entry(token_id, text, _finite(figures.log_prob)) | {"top_logprobs": top}

    content = map(with_top, choice.text.new_ids, spelt.new.tokens, choice.new_figures)
    return Lazy(
        index=index,
        message={"role": "assistant", "content": spelt.new.text},
        logprobs=Lazy(content=content) if body.logprobs else None,
        finish_reason=spelt.finish_reason,
    )


def _prompt_logprobs(tokenizer: Tokenizer, body: bodies.Generating, choice: Choice) -> Iterator[Any] | None:
    """inspect-ai takes the first key of each map for the real token."""
    if (top_k := body.prompt_logprobs) is None:
        return None
    values = choice.ranked

    def of_target(index: int, own_id: int) -> dict[int, Any]:
        top = _alternatives(values["top_ids"][index, :top_k], values["top_log_probs"][index, :top_k])
        own = (int(values["rank"][index]), (own_id, _finite(float(values["log_prob"][index]))))
        return {
            token_id: {"logprob": log_prob, "rank": rank, "decoded_token": tokenizer.text_of(token_id)}
            for rank, (token_id, log_prob) in (own, *enumerate(top, start=1))
        }

    return itertools.chain([None], itertools.starmap(of_target, enumerate(choice.prompt.ids[1:].tolist())))


def _alternatives(ids: np.ndarray, log_probs: np.ndarray) -> Iterator[tuple[int, float]]:
    return zip(ids.tolist(), np.where(log_probs == -np.inf, _IMPOSSIBLE, log_probs).tolist(), strict=True)


def _finite(log_prob: float) -> float:
    return _IMPOSSIBLE if log_prob == -np.inf else log_prob


def _name(tokenizer: Tokenizer, body: bodies.Generating, token_id: int) -> str:
    return _by_id(token_id) if body.return_tokens_as_token_ids else tokenizer.text_of(token_id)


def _by_id(token_id: int) -> str:
    return f"token_id:{token_id}"
