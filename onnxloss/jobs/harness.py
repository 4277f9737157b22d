"""Answer lm-evaluation-harness's requests, under the name `onnxloss`."""

import itertools
from typing import Any

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError, require, warn
from onnxloss.jobs.load import load
from onnxloss.runtime.providers import CPU
from onnxloss.runtime.runner import Reduction
from onnxloss.scoring import protocols
from onnxloss.scoring.engine import count_targets
from onnxloss.scoring.model import Model
from onnxloss.scoring.request import Request
from onnxloss.scoring.totals import warn_if_guessing

require("eval", "The lm-eval backend", "lm_eval")

import lm_eval.models  # noqa: E402, F401  (0.4.13 loses its own backends if one registers before this)
from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import model_registry  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text  # noqa: E402


class OnnxLossLM(LM):
    """`pretrained` is anything that `onnxloss.load` takes, and other keywords go there too.

    Every request of a kind goes to the batcher at once, so the harness's batch size has no effect.
    """

    def __init__(
        self,
        pretrained: Any = None,
        max_length: int | None = None,
        device: str | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        show_progress: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        pretrained = pretrained or options.pop("model", None)
        if pretrained is None:
            raise OnnxLossError("The onnxloss backend needs a model: pass pretrained=MODEL.")
        options.setdefault("provider", device or CPU.name)
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        context_length = self.model.manifest.model.context_length
        self._windowing = protocols.LM_EVAL.windowing(context_length, window=max_length or context_length)
        self.max_length = self._windowing.window
        self._show_progress = show_progress

    # Each `requests` is a list of the harness's Instance objects, which hold their arguments in `args`.

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        pairs = [instance.args for instance in requests]
        show_progress = self._show_progress and not disable_tqdm
        results = self.model.loglikelihood(pairs, window=self.max_length, progress=show_progress)
        return self._remember("loglikelihood", requests, [(result.logprob, result.is_greedy) for result in results])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        documents = (instance.args[0] for instance in requests)
        texts = list(protocols.LM_EVAL.make_requests(documents, self.model.tokenizer, self._windowing))
        windows = [window for text in texts for window in text.requests]
        token_count = count_targets(windows)
        with progress.bar("Scoring tokens", token_count, self._show_progress and not disable_tqdm) as advance:
            answered = self.model.engine.stream(windows, advance)
            window_nlls = (float(losses.sum(dtype=np.float64)) for _, losses in answered)
            logprobs = [-sum(itertools.islice(window_nlls, len(text.requests))) for text in texts]
        warn_if_guessing(-sum(logprobs), token_count, self.model.manifest.model.vocab_size)
        return self._remember("loglikelihood_rolling", requests, logprobs)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Greedy, and with no cache: each new token runs the whole text again."""
        texts = []
        with progress.bar("Generating", len(requests), self._show_progress and not disable_tqdm) as advance:
            for instance in requests:
                prompt, settings = instance.args[:2]
                texts.append(self._generate(prompt, normalize_gen_kwargs(settings)))
                advance(1)
        return self._remember("generate_until", requests, texts)

    def _generate(self, prompt: str, settings: dict[str, Any]) -> str:
        if settings["do_sample"] or settings.get("num_beams", 1) > 1:
            raise OnnxLossError("The onnxloss backend generates greedily. Set do_sample=False, or use `hf`.")
        tokenizer, max_new_tokens = self.model.tokenizer, settings["max_gen_toks"]
        prompt_ids = self._prompt_ids(prompt, max_new_tokens)
        stop_texts = [stop for stop in settings["until"] if stop]
        generated: list[int] = []
        while len(generated) < max_new_tokens and not any(stop in tokenizer.decode(generated) for stop in stop_texts):
            token_id = self._likeliest_next_id(prompt_ids + generated)
            if token_id == self.model.manifest.model.eos_token_id:
                break
            generated.append(token_id)
        return postprocess_generated_text(tokenizer.decode(generated, skip_special_tokens=True), stop_texts, None)

    def _prompt_ids(self, prompt: str, max_new_tokens: int) -> list[int]:
        room = self.max_length - max_new_tokens
        if room < 1:
            raise OnnxLossError(
                f"max_gen_toks is {max_new_tokens}, and the model holds {self.max_length} tokens. Lower it."
            )
        ids = self.model.tokenizer.encode(prompt).ids.tolist() or [self.model.tokenizer.prefix_id]
        if len(ids) > room:
            warn(f"A prompt is longer than {room:,} tokens, so it loses its beginning.")
        return ids[-room:]

    def _likeliest_next_id(self, ids: list[int]) -> int:
        any_target = np.array([0])
        request = Request(np.array(ids), positions=np.array([len(ids) - 1]), targets=any_target)
        (answer,) = self.model.engine.answer([request], Reduction.DETAILS)
        return int(answer["argmax"][0])

    def _remember(self, kind: str, requests: list[Any], results: list[Any]) -> list[Any]:
        """Put the results into the harness's cache, if it keeps one."""
        for instance, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, instance.args, result)
        return results


if "onnxloss" not in model_registry:
    model_registry.register("onnxloss")(OnnxLossLM)
