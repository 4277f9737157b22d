"""Compare models with a base over a corpus: token by token where they share a vocabulary, and else by the byte."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.checks import side_by_side
from onnxloss.checks.comparison import Comparison
from onnxloss.checks.side_by_side import PairedTargets
from onnxloss.checks.tokenizer_watch import TokenizerWatch
from onnxloss.scoring.documents import AnyDocument
from onnxloss.scoring.engine import count_targets, in_groups
from onnxloss.scoring.measure import measure_perplexity
from onnxloss.scoring.model import Model
from onnxloss.scoring.protocols import WindowedText
from onnxloss.scoring.request import Request
from onnxloss.scoring.totals import Totals, exp, warn_if_guessing
from onnxloss.scoring.windowed_corpus import PerplexityOptions, WindowedCorpus
from onnxloss.scoring.windows import Windowing
from onnxloss.store.manifest import MODEL_FILE, WEIGHTS_FILE

PairObserver = Callable[[Request, PairedTargets], None]  # is shown each request and one model's figures, in order

_GROUP_TOKENS = 512  # requests run together until they have this many ids
_TOKENIZERS_DIFFER = (
    "The tokenizers differ, so the models predict different tokens: only bits per byte compares. The "
    "perplexity ratio, KL divergence and top-1 agreement need one vocabulary."
)


@dataclass(frozen=True)
class _OwnFigures:
    """What is measured of one model alone."""

    model: Model
    perplexity: float
    bits_per_byte: float
    tokens_per_second: float

    @property
    def bytes_on_disk(self) -> int:
        files = (self.model.folder / name for name in (MODEL_FILE, WEIGHTS_FILE))
        return sum(file.stat().st_size for file in files if file.exists())


class _Tally:
    """Running totals over the targets of both models."""

    def __init__(self) -> None:
        self.base_losses = Totals()
        self.other_losses = Totals()
        self.loss_changes = Totals()  # the other's minus the base's
        self.probability_changes = Totals()
        self.kl_parts: list[np.ndarray] = []  # all are kept, for the quantiles
        self.same_top1_count = 0

    def add(self, paired: PairedTargets) -> None:
        self.base_losses.add(paired.base_loss)
        self.other_losses.add(paired.other_loss)
        self.loss_changes.add(paired.other_loss - paired.base_loss)
        self.probability_changes.add(np.exp(-paired.other_loss) - np.exp(-paired.base_loss))
        self.kl_parts.append(paired.kl)
        self.same_top1_count += int(paired.same_top1.sum())

    def add_figures_to(self, comparison: Comparison) -> Comparison:
        """perplexity_ratio = exp(mean loss change), so its standard error is that ratio times the mean's."""
        kl = np.concatenate(self.kl_parts)
        ratio, stderr = exp(self.loss_changes.mean), self.loss_changes.stderr
        return dataclasses.replace(
            comparison,
            perplexity_ratio=ratio,
            perplexity_ratio_stderr=None if stderr is None else ratio * stderr,
            kl_mean=float(kl.mean(dtype=np.float64)),
            kl_median=float(np.median(kl)),
            kl_p99=float(np.quantile(kl, 0.99)),
            kl_max=float(kl.max()),
            top1_agreement=self.same_top1_count / len(kl),
            probability_change_mean=self.probability_changes.mean,
            probability_change_rms=math.sqrt(self.probability_changes.mean_square),
        )


def by_token(
    base: Model,
    others: Sequence[Model],
    documents: Iterable[AnyDocument],
    options: PerplexityOptions,
    show_progress: bool,
    observers: Sequence[PairObserver] = (),
) -> list[Comparison]:
    """Every model scores the base tokenizer's ids. A comparison fails if the other's own would differ.

    `observers` has one for each other model, or none.
    """
    watches = [TokenizerWatch(base.tokenizer, other.tokenizer, options.protocol) for other in others]

    def watch_all(windowed: WindowedText) -> None:
        for watch in watches:
            watch.observe(windowed)

    corpus = WindowedCorpus(documents, base.tokenizer, base.manifest.model.context_length, options, watch_all)
    base_engine, other_engines = base.open().engine, [other.open().engine for other in others]
    tallies = [_Tally() for _ in others]
    timed_targets, seconds = 0, np.zeros(1 + len(others))
    with progress.bar("Comparing tokens", corpus.target_count, show_progress) as advance:
        for number, group in enumerate(in_groups(corpus.requests, _GROUP_TOKENS)):
            run = side_by_side.run(base_engine, other_engines, group)
            for request, all_paired in zip(group, run.by_request, strict=True):
                for tally, paired in zip(tallies, all_paired, strict=True):
                    tally.add(paired)
                for observe, paired in zip(observers, all_paired, strict=False):
                    observe(request, paired)
            if number > 0:  # a session's first run mostly claims memory, so it is not timed
                timed_targets += count_targets(group)
                seconds += run.seconds
            advance(count_targets(group))
        if not timed_targets:  # there was just one group, so it runs again to be timed
            timed_targets = count_targets(group)
            seconds += side_by_side.run(base_engine, other_engines, group).seconds

    def own_figures(model: Model, losses: Totals, own_seconds: float) -> _OwnFigures:
        return _OwnFigures(model, exp(losses.mean), corpus.bits_per_byte(losses.sum), timed_targets / own_seconds)

    base_losses = tallies[0].base_losses
    warn_if_guessing(base_losses.sum, base_losses.count, base.manifest.model.vocab_size)
    corpus.unread.warn(base_losses.count)
    base_seconds, *others_seconds = seconds.tolist()
    base_figures = own_figures(base, base_losses, base_seconds)
    comparisons = []
    for other, tally, watch, own_seconds in zip(others, tallies, watches, others_seconds, strict=True):
        notes = list(watch.notes)
        extra_ids = base.manifest.model.vocab_size - other.manifest.model.vocab_size
        if extra_ids > 0:
            notes.append(f"The base predicts {extra_ids:,} id(s) that the other lacks. KL divergence leaves them out.")
        other_figures = own_figures(other, tally.other_losses, own_seconds)
        comparison = _comparison(base_figures, other_figures, base_losses.count, options, corpus.windowing, notes)
        comparisons.append(dataclasses.replace(tally.add_figures_to(comparison), failures=watch.failures))
    return comparisons


def by_byte(
    base: Model,
    others: Sequence[Model],
    documents: Sequence[AnyDocument],
    options: PerplexityOptions,
    show_progress: bool,
) -> list[Comparison]:
    """Each model scores its own tokenizer's ids."""

    def measure(model: Model) -> tuple[_OwnFigures, int]:
        result = measure_perplexity(model.open().engine, model.tokenizer, documents, options, show_progress)
        figures = _OwnFigures(model, result.perplexity, result.bits_per_byte, result.tokens / result.seconds)
        return figures, result.tokens

    base_figures, token_count = measure(base)
    windowing = options.windowing(base.manifest.model.context_length)
    return [
        _comparison(base_figures, measure(other)[0], token_count, options, windowing, [_TOKENIZERS_DIFFER])
        for other in others
    ]


def _comparison(
    base: _OwnFigures,
    other: _OwnFigures,
    token_count: int,
    options: PerplexityOptions,
    windowing: Windowing,
    notes: list[str],
) -> Comparison:
    return Comparison(
        passed=True,  # until the job holds it to the user's limits
        base_perplexity=base.perplexity,
        other_perplexity=other.perplexity,
        base_bits_per_byte=base.bits_per_byte,
        other_bits_per_byte=other.bits_per_byte,
        base_tokens_per_second=base.tokens_per_second,
        other_tokens_per_second=other.tokens_per_second,
        base_bytes=base.bytes_on_disk,
        other_bytes=other.bytes_on_disk,
        base_precision=base.model.manifest.options.precision,
        other_precision=other.model.manifest.options.precision,
        tokens=token_count,
        protocol=options.protocol.name,
        window=windowing.window,
        stride=windowing.stride,
        provider=base.model.engine.runner.options.provider,
        notes=notes,
        turns=options.protocol.turns,
        task=base.model.task,
        masking=options.protocol.masking,
    )
