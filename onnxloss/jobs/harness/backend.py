"""Answer lm-evaluation-harness's requests, under the name `onnxloss`, as its `hf` backend would."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxloss import notices, progress
from onnxloss.errors import OnnxLossError, check_count, require
from onnxloss.jobs.harness import arguments, generation, seq2seq, stored_answers
from onnxloss.jobs.load import load
from onnxloss.notices import Notice, tell, warn
from onnxloss.scoring.chat.conversations import BadConversationError
from onnxloss.scoring.generation.loop import generate
from onnxloss.scoring.generation.text import Text
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.protocols import encode_as_lm_eval
from onnxloss.scoring.perplexity.totals import warn_if_guessing
from onnxloss.scoring.perplexity.windows import rolling
from onnxloss.scoring.request import Request, count_targets
from onnxloss.scoring.tasks.task import GENERATION
from onnxloss.scoring.text import unread
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.store import cache, chat_files, model_config

require("eval", "The lm-eval backend", "lm_eval")

import lm_eval.models  # noqa: E402, F401  (0.4.13 loses its own backends if one registers before this)
from lm_eval.api.model import LM, hash_args  # noqa: E402
from lm_eval.api.registry import model_registry  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text  # noqa: E402


class OnnxLossLM(LM):
    """`pretrained` is anything that `onnxloss.load` takes. Other keywords are those of `load`, or of `hf`.

    Every request of a kind goes to the batcher at once, so the harness's batch size has no effect.
    `allow` takes the words of --allow. Commas divide the harness's model arguments, so put + between several.
    `seed` is for sampling. By default it is drawn from NumPy, which the harness seeds.
    """

    def __init__(
        self,
        pretrained: Any = None,
        max_length: int | None = None,
        device: str | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        show_progress: bool = True,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        allow: notices.Words = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            pretrained = options.pop("model", None)
        if pretrained is None:
            raise OnnxLossError("The onnxloss backend needs a model: pass pretrained=MODEL.")
        if enable_thinking and think_end_token is None:
            raise OnnxLossError(
                "enable_thinking needs think_end_token, such as </think>, to find the answer. Pass both."
            )
        self._allowed = notices.as_words(allow.split("+") if isinstance(allow, str) else allow)
        with notices.gathering(self._allowed):
            self._allowed = notices.allowed()  # with those of the job that this is a part of
            self.model = _load(pretrained, device, options)
            self.notices: list[Notice] = notices.so_far()  # and those of all requests since
        self._task = self.model.engine.task
        self._task.refuse(
            {"lm-eval": True}, "Use `onnxloss score`, with --choices for a masked model's pseudo-log-likelihoods"
        )
        context_length = self.model.manifest.model.context_length
        if self._task.needs_contexts and max_length is None:
            trained_on = seq2seq.default_max_length(self.model)
            max_length = min(trained_on, context_length or trained_on)
        self.max_length = protocols.LM_EVAL.windowing(context_length, window=max_length or context_length).window
        check_count("seed", seed, least=0)
        self._show_progress, self._seed = show_progress, seed
        self._add_bos_token, self._chosen_prefix_id = add_bos_token, prefix_token_id
        self._stored: stored_answers.StoredAnswers | None = None
        self._thinks = bool(enable_thinking)
        self._think_end = int(str(think_end_token)) if str(think_end_token).isdigit() else think_end_token
        self._template_variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_variables["enable_thinking"] = enable_thinking

    def get_model_info(self) -> dict[str, Any]:
        """The harness puts this under `config` in its results, once all requests are answered."""
        return {"notices": [vars(notice) for notice in self.notices]}

    def set_cache_hook(self, cache_hook: Any) -> None:
        """The harness calls this as it opens the cache of --use-cache."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            settings = (self.max_length, self._add_bos_token, self._chosen_prefix_id, self._think_end)
            self._stored = stored_answers.StoredAnswers(
                cache_hook.dbdict, self.model, (*settings, sorted(self._allowed))
            )
            with self._gathering():
                notices.repeat(self._stored.notices)

    @property
    def prefix_token_id(self) -> int:
        return self.model.tokenizer.prefix_id if self._chosen_prefix_id is None else self._chosen_prefix_id

    @property
    def tokenizer_name(self) -> str:
        """The harness names its cache of requests by this."""
        return cache.digest(self.model.tokenizer.chat_template.sources, self._template_variables)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's log. As with `hf`, the default template is applied, whichever is named."""
        if isinstance(chat_template, str) and chat_template != chat_files.DEFAULT:
            message = (
                f"The model's default chat template is applied, as by the `hf` backend, and not {chat_template!r}."
            )
            with self._gathering():
                tell("default-template", message)
        return self.model.tokenizer.chat_template.sources[chat_files.DEFAULT] if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        template, variables = self.model.tokenizer.chat_template, self._template_variables

        def render(messages: list[dict[str, str]]) -> str:
            if add_generation_prompt:
                return template.render(messages, variables, generation_prompt=True)
            return template.render_unfinished(messages, variables)

        try:
            return render(chat_history)
        except BadConversationError:
            without_system = [message for message in chat_history if message["role"] != "system"]
        try:
            rendered = render(without_system)
        except BadConversationError as error:
            raise OnnxLossError(f"A prompt of this task cannot be rendered: {error}.") from error
        with self._gathering():
            tell(
                "dropped-parts",
                "The chat template refuses a system message, so it is left out, as by the `hf` backend.",
            )
        return rendered

    # Each `requests` is a list of the harness's Instance objects, which hold their arguments in `args`.

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        with self._gathering():
            return self._remember("loglikelihood", requests, self._score_pairs(requests, disable_tqdm))

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        with self._gathering():
            return self._remember("loglikelihood_rolling", requests, self._score_texts(requests, disable_tqdm))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        with self._gathering():
            return self._generate_all(requests, disable_tqdm)

    @contextlib.contextmanager
    def _gathering(self) -> Iterator[None]:
        with self.model.gathering(self._allowed):
            yield
            self.notices = list(dict.fromkeys(self.notices + notices.so_far()))

    def _score_pairs(self, requests: list[Any], disable_tqdm: bool) -> list[tuple[float, bool]]:
        if self._thinks:
            raise OnnxLossError("enable_thinking is for tasks that generate. Leave it out for those that score text.")
        windows, unread_text = [], unread.Unread()
        for context, continuation in (instance.args for instance in requests):
            if self._task.needs_contexts:
                settings = (self._encode, self.prefix_token_id, self.max_length)
                windows.append(seq2seq.pair_request(self.model, *settings, context, continuation))
                unread_text += unread.count(
                    self.model.tokenizer, continuation, self.model.tokenizer.split(continuation)
                )
                continue
            context_ids, tokens = self._split_pair(context, continuation)
            ids = np.concatenate([context_ids, tokens.ids])
            if len(ids) > self.max_length + 1:
                cause = f"A context and its continuation pass {self.max_length:,} tokens"
                tell("cut-context", f"{cause}, so the context loses its beginning.")
            windows += rolling(ids, len(context_ids), self.max_length)
            unread_text += unread.count(self.model.tokenizer, continuation, tokens.shifted(-len(context)))
        with self._bar("Scoring tokens", count_targets(windows), disable_tqdm) as advance:
            answers = self.model.engine.answer(windows, advance=advance)
        results = [(-float(values["loss"].sum(dtype=np.float64)), bool(values["greedy"].all())) for values in answers]
        self._tell_of_doubts((logprob for logprob, _ in results), windows, unread_text)
        return results

    def _score_texts(self, requests: list[Any], disable_tqdm: bool) -> list[float]:
        windows_by_text, unread_text = [], unread.Unread()
        for text in (instance.args[0] for instance in requests):
            tokens = self._encode(text).after([self.prefix_token_id])
            if self._task.needs_contexts:
                windows_by_text.append(list(seq2seq.rolling_requests(self.model, tokens.ids, self.max_length)))
            else:
                windows_by_text.append(list(rolling(tokens.ids, first=1, window=self.max_length)))
            unread_text += unread.count(self.model.tokenizer, text, tokens)
        windows = list(itertools.chain.from_iterable(windows_by_text))
        with self._bar("Scoring tokens", count_targets(windows), disable_tqdm) as advance:
            answered = self.model.engine.stream(windows, advance)
            window_nlls = (float(losses.sum(dtype=np.float64)) for _, losses in answered)
            logprobs = [-sum(itertools.islice(window_nlls, len(own))) for own in windows_by_text]
        self._tell_of_doubts(logprobs, windows, unread_text)
        return logprobs

    def _generate_all(self, requests: list[Any], disable_tqdm: bool) -> list[str]:
        self._task.refuse({GENERATION: True}, "Choose tasks that score text, or use `hf`")
        of_the_model = model_config.generation_settings([self.model.folder])
        seed = int(np.random.randint(2**31)) if self._seed is None else self._seed  # the harness seeds NumPy
        draws: Counter[str] = Counter()  # a prompt that is repeated gets other random numbers each time
        planned = []
        for prompt, given in (instance.args[:2] for instance in requests):
            draws[prompt] += 1
            planned.append(self._plan_text(prompt, given, of_the_model, seed, draws[prompt]))
        results = [""] * len(requests)
        with self._bar("Generating", len(requests), disable_tqdm) as advance:
            for index in generate(self.model.engine, [text for text, _ in planned]):
                text, stop_texts = planned[index]
                results[index] = self._answer_in(text.new_ids, stop_texts)
                self._remember("generate_until", [requests[index]], [results[index]])
                advance(1)
        return results

    def _plan_text(
        self, prompt: str, given: dict[str, Any], of_the_model: dict[str, Any], seed: int, repeat: int
    ) -> tuple[Text, list[str]]:
        """Also returns the texts that stop it."""
        of_the_task = normalize_gen_kwargs(given)
        settings = of_the_model | of_the_task
        decoding, stops = (
            generation.decoding(settings, of_the_task),
            generation.stopping(self.model.tokenizer, settings),
        )
        ids = self._prompt_ids(prompt, settings["max_gen_toks"])
        count = generation.most_new_tokens(settings, len(ids), self.max_length)
        if decoding.temperature:
            seed = seed if settings.get("seed") is None else settings["seed"]
            if self._stored is not None:
                self._stored.forget_next_time(hash_args("generate_until", (prompt, given)))
        return Text(ids, count, decoding, stops, (seed, int(cache.digest(prompt), 16), repeat)), stops.texts

    def _encode(self, text: str) -> Tokens:
        """Once `add_bos_token` is given, transformers forgets whatever else a causal model's tokenizer adds."""
        tokenizer, bos_id = self.model.tokenizer.for_sources, self.model.manifest.model.bos_token_id
        if self._add_bos_token is None:
            adds_nothing = not tokenizer.ids_before and not tokenizer.ids_after  # and so needs no prefix token
            return tokenizer.split(text) if adds_nothing else encode_as_lm_eval(tokenizer, text, self.prefix_token_id)
        if self._add_bos_token and self._task.needs_contexts:  # whose tokenizers keep their own special tokens
            return encode_as_lm_eval(tokenizer, text, self.prefix_token_id)
        if self._add_bos_token and bos_id is not None and not text.startswith(tokenizer.decode([self.prefix_token_id])):
            return tokenizer.split(text).after([bos_id])
        return tokenizer.split(text)

    def _split_pair(self, context: str, continuation: str) -> tuple[np.ndarray, Tokens]:
        """The harness's own split: by the number of the context's tokens, whatever the tokens after them spell."""
        if context:
            context_ids = self._encode(context.rstrip()).ids
            tokens = self._encode(context + continuation)[len(context_ids) :]
        else:
            context_ids, tokens = np.array([self.prefix_token_id], np.int32), self.model.tokenizer.split(continuation)
            if tokens.starts_with([self.prefix_token_id]):
                tokens = tokens[1:]
        if not len(context_ids) or not 0 < len(tokens) <= self.max_length:
            raise OnnxLossError(
                f"lm-eval splits {context[-40:]!r} and {continuation[:40]!r} into a context of {len(context_ids)} "
                f"token(s) and a continuation of {len(tokens)}. Each needs one, and a continuation at most "
                f"{self.max_length:,}; its `hf` backend fails here too. Put a space between them in the task, or "
                "use `Model.loglikelihood`, which can score any pair."
            )
        return context_ids, tokens

    def _answer_in(self, generated: list[int], stop_texts: list[str]) -> str:
        tokenizer = self.model.tokenizer
        if not isinstance(self._think_end, int):
            text = tokenizer.decode(generated, skip_special_tokens=True)
            return postprocess_generated_text(text, stop_texts, self._think_end)
        answer = list(itertools.takewhile(lambda token_id: token_id != self._think_end, reversed(generated)))[::-1]
        return postprocess_generated_text(tokenizer.decode(answer, skip_special_tokens=True).lstrip(), stop_texts, None)

    def _prompt_ids(self, prompt: str, max_new_tokens: int) -> list[int]:
        room = self.max_length - max_new_tokens
        if room < 1:
            raise OnnxLossError(
                f"max_gen_toks is {max_new_tokens}, and the model holds {self.max_length} tokens. Lower it."
            )
        ids = self._encode(prompt).ids.tolist() or [self.prefix_token_id]
        if len(ids) > room:
            tell("cut-context", f"A prompt is longer than {room:,} tokens, so it loses its beginning.")
        return ids[-room:]

    def _bar(self, title: str, total: int, disable_tqdm: bool) -> Any:
        return progress.bar(title, total, self._show_progress and not disable_tqdm)

    def _tell_of_doubts(
        self, logprobs: Iterable[float], windows: Sequence[Request], unread_text: unread.Unread
    ) -> None:
        warn_if_guessing(-sum(logprobs), count_targets(windows), self.model.manifest.model.vocab_size)
        notices.repeat(unread_text.notices)

    def _remember(self, kind: str, requests: list[Any], results: list[Any]) -> list[Any]:
        """Put the results into the harness's cache, if it keeps one."""
        if self._stored is not None:
            self._stored.add_notices(notices.so_far())
        for instance, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, instance.args, result)
        if self._stored is not None:
            self._stored.commit()
        return results


def _load(pretrained: Any, device: str | None, options: dict[str, Any]) -> Model:
    if isinstance(pretrained, Model):
        if options:
            warn(f"The model is loaded already, so these arguments have no effect: {', '.join(options)}.")
        return pretrained
    model = load(**arguments.for_load(pretrained, device, options))
    if options.get("peft") and model.tokenizer.size < model.manifest.model.vocab_size:
        tell(
            "unlike-hf",
            "With peft, the `hf` backend cuts the model's vocabulary down to the tokenizer's. This backend "
            "scores the whole model, as peft does, so its results may differ a little from those of `hf`.",
        )
    return model


if "onnxloss" not in model_registry:
    model_registry.register("onnxloss")(OnnxLossLM)
