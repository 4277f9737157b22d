"""Answer prompts: their own tokens' figures, and the tokens that follow.

`logprobs` are always the model's own, as OpenAI's are. `prompt_logprobs` follow the temperature, which trl relies on.
"""

import dataclasses
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxloss import notices
from onnxloss.graph.contract import Reduction
from onnxloss.runtime.question import LOG_PROBS, Question
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.generation.decoding import Decoding
from onnxloss.scoring.generation.stopping import Stopping
from onnxloss.scoring.generation.text import Text
from onnxloss.scoring.request import Request, check_ids
from onnxloss.serving import limits
from onnxloss.serving.errors import HttpError
from onnxloss.serving.routes import bodies, prompts
from onnxloss.serving.routes.prompts import Prompt
from onnxloss.serving.service import Service, Visit
from onnxloss.serving.work.queries import Query

_LOWEST_TEMPERATURE = 1e-6


@dataclass(frozen=True)
class Wishes:
    """What the two routes name differently."""

    most_new: int | None  # None for `default_new`, as far as those fit
    default_new: int
    logprobs: int | None  # how many alternatives each new token gets
    echo: bool = False  # and each of the prompt's too


@dataclass(frozen=True)
class Figures:
    """Of one token."""

    log_prob: float
    top_ids: np.ndarray
    top_log_probs: np.ndarray


@dataclass(frozen=True)
class Questions:
    """Where one can serve twice, they are equal, and it is asked once."""

    for_echo: Question | None
    for_ranks: Question | None
    for_new: Question


@dataclass(frozen=True)
class Choice:
    prompt: Prompt
    text: Text
    stopping: Stopping
    questions: Questions
    of_prompt: dict[object, TargetValues]  # by `Question.key`, for its tokens after the first. Its choices share this.
    new_figures: list[Figures] = field(default_factory=list)

    @property
    def echoed(self) -> TargetValues:
        return self._values_for(self.questions.for_echo)

    @property
    def ranked(self) -> TargetValues:
        return self._values_for(self.questions.for_ranks)

    def _values_for(self, question: Question | None) -> TargetValues:
        return {} if question is None else self.of_prompt.get(question.key, {})


def answer(visit: Visit, given: Sequence[Prompt], body: bodies.Generating, wishes: Wishes) -> list[Choice]:
    """`n` choices for each prompt, one prompt after another."""
    service = visit.service
    questions = _questions(service, body, wishes)
    decoding = Decoding(body.repetition_penalty, body.temperature, max(body.top_k, 0), body.top_p)
    stop_texts = [body.stop] if isinstance(body.stop, str) else body.stop
    stopping = Stopping(visit.tokenizer, service.end_ids, list(filter(None, stop_texts)), goes_on=True)

    counts = [_new_token_count(service, prompt, wishes) for prompt in given]
    _hold_room(visit, given, counts, body, wishes)
    choices, queries = [], []
    for prompt, most_new in zip(given, counts, strict=True):
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        texts = [Text(prompt.ids.tolist(), most_new, decoding, stopping, (seed, number)) for number in range(body.n)]
        of_prompt: dict[object, TargetValues] = {}
        own = [Choice(prompt, text, stopping, questions, of_prompt) for text in texts]
        queries += _queries(service, own, wishes)
        choices += own
    visit.answer(queries)
    return choices


def _queries(service: Service, choices: Sequence[Choice], wishes: Wishes) -> list[Query]:
    """For the choices of one prompt."""
    first, *others = choices
    ids, questions = first.prompt.ids, first.questions
    about_prompt = {own.key: own for own in (questions.for_echo, questions.for_ranks) if own and len(ids) > 1}
    generating = []
    if not first.text.is_finished:
        # Where one question serves for the prompt and for what follows, a model without a cache reads it only once.
        with_prompt = about_prompt.pop(questions.for_new.key, None) is not None
        generating = [_generating(service, first, wishes, with_prompt)]
        generating += [_generating(service, choice, wishes, with_prompt=False) for choice in others]
    request = Request.next_tokens(ids)
    scoring = [Query(request, own, first.of_prompt.setdefault(key, {}).update) for key, own in about_prompt.items()]
    return scoring + generating


def _generating(service: Service, choice: Choice, wishes: Wishes, with_prompt: bool) -> Query:
    text, question = choice.text, choice.questions.for_new

    def extend(values: TargetValues) -> Request | None:
        if with_prompt and not text.new_ids:
            choice.of_prompt[question.key] = {name: array[:-1] for name, array in values.items()}
        if question is LOG_PROBS:
            text.extend(values["log_probs"][-1], values["log_total"][-1])
        else:
            text.append(int(values["top_ids"][-1, 0]))
        if wishes.logprobs is not None:
            choice.new_figures.append(_of_new_token(text.ids[-1], values, wishes.logprobs))
        if text.is_finished:
            return None
        check_ids(np.array(text.ids), service.model.engine.facts.input_vocab_size)
        return text.next_request()

    return Query(text.next_request(0 if with_prompt else None), question, extend, growth=text.most_left - 1)


def _of_new_token(token_id: int, values: TargetValues, top_k: int) -> Figures:
    if "log_probs" not in values:
        top_ids, top_log_probs = values["top_ids"][-1], values["top_log_probs"][-1]
        return Figures(float(top_log_probs[0]), top_ids[:top_k].copy(), top_log_probs[:top_k].copy())
    log_probs = values["log_probs"][-1]
    top_ids = np.argpartition(-log_probs, max(top_k - 1, 0))[:top_k]
    top_ids = top_ids[np.lexsort((top_ids, -log_probs[top_ids]))]
    return Figures(float(log_probs[token_id]), top_ids, log_probs[top_ids])


def _questions(service: Service, body: bodies.Generating, wishes: Wishes) -> Questions:
    vocab_size = service.model.engine.facts.vocab_size
    for name, top_k in (("logprobs", wishes.logprobs), ("prompt_logprobs", body.prompt_logprobs)):
        if (top_k or 0) > vocab_size:
            raise HttpError(f"{name} is past the model's vocabulary. Use {vocab_size:,} or less.", name)
    if 0 < body.temperature < _LOWEST_TEMPERATURE:
        raise HttpError(f"temperature must be 0, or at least {_LOWEST_TEMPERATURE:g}.", "temperature")
    for_echo = for_ranks = None
    if wishes.echo and wishes.logprobs is not None:
        for_echo = Question(Reduction.DISTRIBUTION, max(wishes.logprobs, 1))
    if body.prompt_logprobs is not None:
        for_ranks = Question(Reduction.RANKED, max(body.prompt_logprobs, 1), temperature=body.temperature or 1)
        if for_ranks.temperature != 1:
            message = f"prompt_logprobs are at temperature {body.temperature:g}. For the model's own, send 0 or 1."
            notices.tell("temperature", message)
        elif for_echo is not None:
            for_echo = for_ranks = dataclasses.replace(for_ranks, top_k=max(for_echo.top_k, for_ranks.top_k))
    if body.temperature or body.repetition_penalty != 1:
        return Questions(for_echo, for_ranks, LOG_PROBS)
    top_k = max(wishes.logprobs or 0, 1)  # greedy decoding needs only the likeliest id
    wide_enough = (own for own in (for_echo, for_ranks) if own is not None and own.top_k >= top_k)
    return Questions(for_echo, for_ranks, next(wide_enough, Question(Reduction.DISTRIBUTION, top_k)))


def _new_token_count(service: Service, prompt: Prompt, wishes: Wishes) -> int:
    """The last new token is not read, so it needs no room."""
    room = service.max_length - len(prompt.ids) + 1
    if room < 1:
        fix = "Shorten it, or use /score, which reads it in windows"
        raise prompts.too_long(service, f"a prompt has {len(prompt.ids)}", "prompt", fix)
    if wishes.most_new is None:
        return min(wishes.default_new, room)
    if wishes.most_new > room:
        length = f"a prompt has {len(prompt.ids)}, with {wishes.most_new} to follow"
        raise prompts.too_long(service, length, "max_tokens", f"Shorten it, or lower max_tokens to {room}")
    return wishes.most_new


def _hold_room(
    visit: Visit, given: Sequence[Prompt], new_counts: Sequence[int], body: bodies.Generating, wishes: Wishes
) -> None:
    prompt_tokens, new_tokens = body.n * sum(len(prompt.ids) for prompt in given), body.n * sum(new_counts)
    limits.refuse_past(limits.TOKENS, prompt_tokens + new_tokens, "tokens, with those to generate")
    log_probs = 0 if body.prompt_logprobs is None else prompt_tokens * (1 + body.prompt_logprobs)
    if wishes.logprobs is not None:
        log_probs += (new_tokens + prompt_tokens * wishes.echo) * (1 + wishes.logprobs)
    visit.hold_for_reply(log_probs, objects=2 * new_tokens + prompt_tokens // 2)
