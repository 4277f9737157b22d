"""Answer lm-evaluation-harness's requests, under the name `onnxloss`."""

from typing import Any

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError, require, warn
from onnxloss.graph.names import Want
from onnxloss.jobs.load import load
from onnxloss.scoring import protocols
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
        if (pretrained := pretrained or options.pop("model", None)) is None:
            raise OnnxLossError("The onnxloss backend needs a model: pass pretrained=MODEL.")
        options.setdefault("provider", device or "cpu")
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        context = self.model.manifest.model.context
        self.max_length = protocols.windows("lm-eval", context, max_length or context, None).window
        self._show = show_progress

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        results = self.model.loglikelihood(pairs, window=self.max_length, progress=self._show and not disable_tqdm)
        return self._remember("loglikelihood", requests, [(r.logprob, r.is_greedy) for r in results])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = protocols.Windows(self.max_length, self.max_length)
        texts = (request.args[0] for request in requests)
        pieces = list(protocols.PROTOCOLS["lm-eval"].pieces(texts, self.model.tokenizer, windows))
        ours = [request for piece in pieces for request in piece.requests]
        tokens = sum(request.count for request in ours)
        with progress.bar("Scoring tokens", tokens, self._show and not disable_tqdm) as advance:
            sums = (float(answer["loss"].sum(dtype=np.float64)) for answer in self.model.engine.stream(ours, advance))
            totals = [-sum(next(sums) for _ in piece.requests) for piece in pieces]
        warn_if_guessing(-sum(totals), tokens, self.model.manifest.model.vocab_size)
        return self._remember("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Greedy, and with no cache: each new token runs the whole text again."""
        with progress.bar("Generating", len(requests), self._show and not disable_tqdm) as advance:
            texts = []
            for request in requests:
                texts.append(self._generate(request.args[0], normalize_gen_kwargs(request.args[1])))
                advance(1)
        return self._remember("generate_until", requests, texts)

    def _generate(self, context: str, settings: dict[str, Any]) -> str:
        if settings["do_sample"] or settings.get("num_beams", 1) > 1:
            raise OnnxLossError("The onnxloss backend generates greedily. Set do_sample=False, or use `hf`.")
        tokenizer, most = self.model.tokenizer, settings["max_gen_toks"]
        if (room := self.max_length - most) < 1:
            raise OnnxLossError(f"max_gen_toks is {most}, and the model holds {self.max_length} tokens. Lower it.")
        ids = tokenizer.encode(context).ids.tolist() or [tokenizer.prefix]
        if len(ids) > room:
            warn(f"A prompt is longer than {room:,} tokens, so it loses its beginning.")
        ids = ids[-room:]
        made: list[int] = []
        stops = [stop for stop in settings["until"] if stop]
        while len(made) < most and not any(stop in tokenizer.decode(made) for stop in stops):
            request = Request(np.array([*ids, *made, 0]), len(ids) + len(made))
            token = int(self.model.engine.answer([request], Want.DETAIL)[0]["argmax"][0])
            if token == self.model.manifest.model.eos_token_id:
                break
            made.append(token)
        return postprocess_generated_text(tokenizer.decode(made, special=False), stops, None)

    def _remember(self, kind: str, requests: list[Any], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results


if "onnxloss" not in model_registry:
    model_registry.register("onnxloss")(OnnxLossLM)
