"""A loaded model, as users hold it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.progress import bar
from onnxloss.runtime.providers import RunOptions
from onnxloss.runtime.runner import Runner, TargetValues, another_model
from onnxloss.scoring import protocols, tensors
from onnxloss.scoring.arguments import as_pairs, as_texts
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.measure import Perplexity, measure_perplexity
from onnxloss.scoring.scores import LogLikelihood, Score, to_loglikelihood, to_score
from onnxloss.scoring.texts import ContextAndText, PreparedText, ScoreOptions, answer, count_scored_tokens, prepare
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.totals import warn_if_guessing
from onnxloss.scoring.unread import Unread
from onnxloss.scoring.windowed_corpus import PerplexityOptions
from onnxloss.store.manifest import TOKENIZER_FILE, read_manifest
from onnxloss.version import VERSION


class Model:
    """An exported folder, ready to score. Get one from `onnxloss.load`.

    It is safe to share between threads, and to fork, pickle and copy. Each process opens the folder for itself.
    """

    def __init__(self, folder: Path, options: RunOptions) -> None:
        self.folder = folder.resolve()
        self.manifest = read_manifest(folder)
        self.engine = Engine(Runner(self.folder, self.manifest, options))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the folder's path and the run options. Unpickling opens the folder again.

        `datasets` names its cache by a hash of the pickle, so the files' times and our version are in it too. They
        are not checked when it is read, since another machine's copy of the folder has other times.
        """
        runner = self.engine.runner
        return _reopen, (str(self.folder), runner.options, runner.identity, (runner.loaded_stamp, VERSION))

    def __repr__(self) -> str:
        return f"<onnxloss.Model {self.folder} ({self.manifest.options.precision}, {self.path})>"

    @property
    def path(self) -> str:
        """Which path the runner takes: "fused, packed", "fused" or "plain"."""
        return self.manifest.capabilities.path

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        self.engine.runner.ensure_same_model()
        return Tokenizer(self.folder / TOKENIZER_FILE, self.manifest.model)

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
    ) -> Perplexity:
        """One figure for a text, or for several documents."""
        options = PerplexityOptions(protocols.by_name(protocol), window, stride, bos, max_windows, wikitext)
        return measure_perplexity(self.engine, self.tokenizer, as_texts(text), options, progress)

    def score(
        self,
        texts: str | Iterable[str],
        *,
        contexts: Iterable[str] | None = None,
        bos: bool = False,
        window: int | None = None,
        stride: int | None = None,
        per_token: bool = False,
        per_word: bool = False,
        rank: bool = False,
        entropy: bool = False,
        progress: bool = False,
    ) -> list[Score]:
        """A result for each text. With `contexts`, each text is scored as the continuation of its own."""
        options = ScoreOptions(bos, window, stride, per_token, per_word, rank, entropy)
        texts = list(as_texts(texts))
        items: list[ContextAndText]
        if contexts is None:
            items = [(None, text) for text in texts]
        else:
            checked_contexts = list(as_texts(contexts, "contexts"))
            if isinstance(contexts, str) or len(checked_contexts) != len(texts):
                raise OnnxLossError(f"contexts must be a list with one text for each of the {len(texts)} texts.")
            items = list(zip(checked_contexts, texts, strict=True))
        answered = self._answer(items, options, progress)
        return [to_score(self.tokenizer, prepared, values, options) for prepared, values in answered]

    def loglikelihood(
        self, pairs: Iterable[tuple[str, str]], *, window: int | None = None, progress: bool = False
    ) -> list[LogLikelihood]:
        """A result for each (context, continuation). scoring/continuations.py says where the two are split."""
        answered = self._answer(as_pairs(pairs), ScoreOptions(window=window), progress)
        for index, (prepared, _) in enumerate(answered):
            if prepared.text and not prepared.target_count:  # its probability would be 1
                raise OnnxLossError(
                    f"The tokenizer gives no token to score for the continuation at index {index}, "
                    f"{prepared.text!r:.60}. Leave that pair out, or use `.score`, which gives None for it."
                )
        return [to_loglikelihood(values) for _, values in answered]

    def loss(self, input_ids: Any = None, **batch: Any) -> tensors.Loss:
        """The loss of `input_ids`, `attention_mask` and `labels`, as model.onnx defines it.

        The first argument may also be the whole batch, as a mapping.
        """
        given = dict(input_ids) if isinstance(input_ids, Mapping) else {"input_ids": input_ids}
        return tensors.loss(self.engine, tensors.read(given | batch, self.manifest.model))

    def open(self) -> "Model":
        """Load the weights now, rather than at the first call."""
        self.engine.runner.open()
        return self

    def _answer(
        self, items: Sequence[ContextAndText], options: ScoreOptions, show_progress: bool
    ) -> list[tuple[PreparedText, TargetValues]]:
        facts = self.manifest.model
        prepared = prepare(self.tokenizer, facts.context_length, items, options)
        token_count = count_scored_tokens(prepared)
        with bar("Scoring tokens", token_count, show_progress) as advance:
            answers = answer(self.engine, prepared, options.reduction, advance)
        nll = sum(float(values["loss"].sum()) for values in answers)
        warn_if_guessing(nll, token_count, facts.vocab_size)
        sum((text.unread for text in prepared), Unread()).warn(token_count)
        return list(zip(prepared, answers, strict=True))


def _reopen(folder: str, options: RunOptions, identity: str, _only_for_hashing: object) -> Model:
    model = Model(Path(folder), options)
    if model.engine.runner.identity != identity:
        raise another_model(model.folder)
    return model
