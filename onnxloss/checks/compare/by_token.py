"""Compare models with a base whose vocabulary they share, token by token over a corpus."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from onnxloss import progress
from onnxloss.checks.compare import side_by_side
from onnxloss.checks.compare.comparison import Comparison, OwnFigures, comparison_of
from onnxloss.checks.compare.side_by_side import PairedTargets
from onnxloss.checks.compare.tokenizer_watch import TokenizerWatch
from onnxloss.notices import Notice
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.protocols import WindowedText
from onnxloss.scoring.perplexity.totals import Totals, exp, warn_if_guessing
from onnxloss.scoring.perplexity.windowed_corpus import Method, WindowedCorpus
from onnxloss.scoring.request import Request, count_targets, in_groups

PairObserver = Callable[[Request, PairedTargets], None]  # is shown each request and one model's figures, in order

_GROUP_TOKENS = 512  # requests run together until they have this many ids


class _Tally:
    """Running totals over the targets of both models."""

    def __init__(self, stderr_units: Sequence[str]) -> None:
        self.base_losses = Totals()
        self.other_losses = Totals()
        self.loss_changes = Totals(stderr_units)  # the other's minus the base's
        self.probability_changes = Totals()
        self.kl = Totals(stderr_units)
        self.kl_parts: list[np.ndarray] = []  # all are kept, for the quantiles
        self.unshared = Totals()
        self.same_top1_count = 0

    def add(self, paired: PairedTargets, document: int) -> None:
        self.base_losses.add(paired.base_loss)
        self.other_losses.add(paired.other_loss)
        self.loss_changes.add(paired.other_loss - paired.base_loss, document)
        self.probability_changes.add(np.exp(-paired.other_loss) - np.exp(-paired.base_loss))
        self.kl.add(paired.kl, document)
        self.kl_parts.append(paired.kl)
        self.unshared.add(paired.unshared)
        self.same_top1_count += int(paired.same_top1.sum())

    def add_figures_to(self, comparison: Comparison) -> Comparison:
        """perplexity_ratio = exp(mean loss change), so its standard error is that ratio times the mean's."""
        kl = np.concatenate(self.kl_parts)
        ratio, stderr = exp(self.loss_changes.mean), self.loss_changes.stderr
        return dataclasses.replace(
            comparison,
            perplexity_ratio=ratio,
            perplexity_ratio_stderr=None if stderr is None else ratio * stderr,
            stderr_unit=self.loss_changes.stderr_unit,
            kl_mean=float(kl.mean(dtype=np.float64)),
            kl_mean_stderr=self.kl.stderr,
            kl_median=float(np.median(kl)),
            kl_p99=float(np.quantile(kl, 0.99)),
            kl_p999=float(np.quantile(kl, 0.999)),
            kl_max=float(kl.max()),
            kl_unshared=self.unshared.mean,
            top1_agreement=self.same_top1_count / len(kl),
            probability_change_mean=self.probability_changes.mean,
            probability_change_rms=math.sqrt(self.probability_changes.sum_of_squares / len(kl)),
        )


def compare(
    base: Model,
    others: Sequence[Model],
    documents: Iterable[AnyDocument],
    options: Method,
    show_progress: bool,
    observers: Sequence[PairObserver] = (),
) -> list[Comparison]:
    """Every model scores the base tokenizer's ids. A comparison fails if the other's own would differ.

    `observers` has one for each other model, or none.
    """
    watches = [TokenizerWatch(base.tokenizer, other.tokenizer, options.protocol) for other in others]

    def watch_all(windowed: WindowedText) -> None:
        for watch in watches if windowed.requests else ():
            watch.observe(windowed)

    corpus = WindowedCorpus(documents, base.tokenizer, base.manifest.model.context_length, options, watch_all)
    base_engine, other_engines = base.open().engine, [other.open().engine for other in others]
    tallies = [_Tally(options.protocol.stderr_units) for _ in others]
    timed_targets, seconds = 0, np.zeros(1 + len(others))
    with progress.bar("Comparing tokens", corpus.target_count, show_progress) as advance:
        for number, group in enumerate(in_groups(corpus.requests, _GROUP_TOKENS)):
            run = side_by_side.run(base_engine, other_engines, group)
            for request, all_paired in zip(group, run.by_request, strict=True):
                for tally, paired in zip(tallies, all_paired, strict=True):
                    tally.add(paired, request.text_number)
                for observe, paired in zip(observers, all_paired, strict=False):
                    observe(request, paired)
            if number > 0:  # a session's first run mostly claims memory, so it is not timed
                timed_targets += count_targets(group)
                seconds += run.seconds
            advance(count_targets(group))
        if not timed_targets:  # there was just one group, so it runs again to be timed
            timed_targets = count_targets(group)
            seconds += side_by_side.run(base_engine, other_engines, group).seconds

    def own_figures(model: Model, losses: Totals, own_seconds: float) -> OwnFigures:
        return OwnFigures(model, exp(losses.mean), corpus.bits_per_byte(losses.sum), timed_targets / own_seconds)

    count = tallies[0].base_losses.count
    warn_if_guessing(tallies[0].base_losses.sum, count, base.manifest.model.vocab_size)
    corpus.row_counts.tell("text")
    base_seconds, *others_seconds = seconds.tolist()
    comparisons = []
    for other, tally, watch, own_seconds in zip(others, tallies, watches, others_seconds, strict=True):
        of_base = own_figures(base, tally.base_losses, base_seconds)
        of_other = own_figures(other, tally.other_losses, own_seconds)
        notices = watch.notices + _about_unshared_ids(base, other, tally.unshared.mean)
        comparison = comparison_of(of_base, of_other, count, options.protocol, corpus.windowing, notices)
        comparisons.append(dataclasses.replace(tally.add_figures_to(comparison), failures=watch.failures))
    return comparisons


def _about_unshared_ids(base: Model, other: Model, nats: float) -> list[Notice]:
    extra = base.manifest.model.vocab_size - other.manifest.model.vocab_size
    if not extra:
        return []
    who = f"The base predicts {extra:,} id(s) that it lacks" if extra > 0 else f"It predicts {-extra:,} more id(s)"
    message = (
        f"{who}. KL divergence is over the shared ids, renormalised. The probability of the rest comes to {nats:.3g} "
        "nats a token, which --max-kl counts too."
    )
    return [Notice("unshared-ids", message)]
