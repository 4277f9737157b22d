"""A loaded model, as users hold it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxloss import progress as bars
from onnxloss.errors import OnnxLossError
from onnxloss.graph.names import Want
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import RunOptions
from onnxloss.scoring import perplexity, rows, tensors
from onnxloss.scoring.engine import Answer, Engine
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.totals import warn_if_guessing
from onnxloss.store import manifest


class Model:
    """An exported folder, ready to score. Safe to share between threads. Get one from `onnxloss.load`."""

    def __init__(self, folder: Path, options: RunOptions) -> None:
        options.ensure_usable()
        self.folder = folder.resolve()
        self.manifest = manifest.read(folder)
        self.engine = Engine(Runner(self.folder, self.manifest, options))

    def __repr__(self) -> str:
        return f"<onnxloss.Model {self.folder} ({self.manifest.options.precision}, {self.path})>"

    @property
    def path(self) -> str:
        """Which path the runner takes: "fused, packed", "fused" or "plain"."""
        return self.manifest.capabilities.path

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        self.engine.runner.ensure_current()
        return Tokenizer(self.folder / manifest.TOKENIZER, self.manifest.model)

    def perplexity(
        self,
        text: str | Iterable[str],
        *,
        protocol: str = "sliding",
        window: int | None = None,
        stride: int | None = None,
        bos: bool | None = None,
        max_windows: int | None = None,
        wikitext: bool = False,
        progress: bool = False,
    ) -> perplexity.Perplexity:
        """One figure for a text, or for several documents."""
        method = perplexity.Method(protocol, window, stride, bos, max_windows, wikitext)
        return perplexity.measure(self.engine, self.tokenizer, as_documents(text), method, progress)

    def score(
        self,
        texts: str | Iterable[str],
        *,
        contexts: Sequence[str] | None = None,
        bos: bool = False,
        window: int | None = None,
        stride: int | None = None,
        per_token: bool = False,
        per_word: bool = False,
        rank: bool = False,
        entropy: bool = False,
        progress: bool = False,
    ) -> list[rows.Score]:
        """A result for each text. With `contexts`, each text is scored as the continuation of its own."""
        options = rows.ScoreOptions(bos, window, stride, per_token, per_word, rank, entropy)
        texts = list(as_documents(texts))
        if contexts is not None and (isinstance(contexts, str) or len(contexts) != len(texts)):
            raise OnnxLossError(f"contexts must be a list with one text for each of the {len(texts)} texts.")
        pairs = zip([None] * len(texts) if contexts is None else contexts, texts, strict=True)
        return [rows.to_score(self.tokenizer, *row, options) for row in self._answer(pairs, options, progress)]

    def loglikelihood(
        self, pairs: Iterable[tuple[str, str]], *, window: int | None = None, progress: bool = False
    ) -> list[rows.LogLikelihood]:
        """A result for each (context, continuation), as lm-eval defines it."""
        pairs = list(as_documents(pairs))
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] is None:
                raise OnnxLossError(f"Expected a list of (context, continuation) pairs, and found {pair!r:.60}.")
        answers = self._answer(pairs, rows.ScoreOptions(window=window), progress)
        return [rows.to_loglikelihood(found) for _, found in answers]

    def loss(self, input_ids: Any = None, **batch: Any) -> tensors.Loss:
        """The loss of `input_ids`, `attention_mask` and `labels`, as model.onnx defines it."""
        given = {**input_ids} if isinstance(input_ids, Mapping) else {"input_ids": input_ids}
        return tensors.loss(self.engine, tensors.read(given | batch, self.manifest.model))

    def open(self, want: Want = Want.LOSS) -> "Model":
        """Load the weights now, rather than at the first call."""
        self.engine.runner.session(want)
        return self

    def _answer(
        self, pairs: Iterable[tuple[str | None, str]], options: rows.ScoreOptions, show: bool
    ) -> list[tuple[rows.Prepared, Answer]]:
        prepared = rows.prepare(self.tokenizer, self.manifest.model.context, pairs, options)
        tokens = rows.targets(prepared)
        with bars.bar("Scoring tokens", tokens, show) as advance:
            answers = rows.answer(self.engine, prepared, options.want, advance)
        nll = sum(float(answer["loss"].sum()) for answer in answers)
        warn_if_guessing(nll, tokens, self.manifest.model.vocab_size)
        return list(zip(prepared, answers, strict=True))


def as_documents(text: Any) -> Iterable[Any]:
    if isinstance(text, str):
        return [text]
    if isinstance(text, bytes | Mapping) or not isinstance(text, Iterable):
        raise OnnxLossError(f"Expected a text or a list of texts, and got {type(text).__name__}.")
    return text
