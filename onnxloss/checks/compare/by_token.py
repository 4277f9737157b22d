"""Compare a model with a base whose vocabulary it shares, token by token over a corpus."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from onnxloss import progress
from onnxloss.checks.compare import side_by_side
from onnxloss.checks.compare.base_run import BaseRun, Pace
from onnxloss.checks.compare.comparison import Comparison, OwnFigures, comparison_of
from onnxloss.checks.compare.side_by_side import PairedTargets, Side, States
from onnxloss.checks.compare.tokenizer_watch import TokenizerWatch
from onnxloss.notices import Notice
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.totals import Totals, exp, warn_if_guessing
from onnxloss.scoring.request import Request, count_targets

PairObserver = Callable[[Request, PairedTargets], None]  # is shown each request and one model's figures, in order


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


def compare(base: BaseRun, other: Model, title: str, show_progress: bool, observe: PairObserver | None) -> Comparison:
    """It scores the base tokenizer's ids, and fails if its own would differ."""
    summary, protocol = base.summary, base.method.protocol
    watch = TokenizerWatch(base.tokenizer, other.tokenizer, protocol, [base.manifest, other.manifest])
    for text in base.texts():
        watch.observe(text)
    tally, base_pace, other_pace = _Tally(protocol.stderr_units), Pace(is_warm=True), Pace()
    with base.opened() as (base_head, groups), other.in_memory() as engine:

        def run(requests: list[Request], states: States) -> list[PairedTargets]:
            started = time.perf_counter()
            own, of_base = Side(States.of(engine, requests), engine.runner.head()), Side(states, base_head)
            own.seconds = time.perf_counter() - started
            all_paired = side_by_side.run(of_base, own, requests)
            other_pace.add(count_targets(requests), own.seconds)
            if other_pace.targets:
                base_pace.add(count_targets(requests), of_base.seconds)
            return all_paired

        with progress.bar(f"Comparing {title}", summary.tokens, show_progress) as advance:
            for requests, states in groups:
                for request, paired in zip(requests, run(requests, states), strict=True):
                    tally.add(paired, request.text_number)
                    if observe is not None:
                        observe(request, paired)
                advance(count_targets(requests))
            if not other_pace.targets:
                run(requests, states)

    def own_figures(losses: Totals, speed: float | None) -> OwnFigures:
        return OwnFigures(exp(losses.mean), summary.bits_per_byte(losses.sum), speed)

    vocab_size = base.manifest.model.vocab_size
    warn_if_guessing(tally.base_losses.sum, summary.tokens, vocab_size)
    base_speed = None if base.body_pace is None else 1 / (base.body_pace.per_target + base_pace.per_target)
    figures = own_figures(tally.base_losses, base_speed), own_figures(tally.other_losses, 1 / other_pace.per_target)
    notices = watch.notices + _about_unshared_ids(vocab_size - other.manifest.model.vocab_size, tally.unshared.mean)
    comparison = comparison_of(*figures, other, summary.tokens, protocol, summary.windowing, notices)
    return dataclasses.replace(tally.add_figures_to(comparison), failures=watch.failures)


def _about_unshared_ids(extra: int, nats: float) -> list[Notice]:
    """`extra` is how many more the base has."""
    if not extra:
        return []
    who = f"The base predicts {extra:,} id(s) that it lacks" if extra > 0 else f"It predicts {-extra:,} more id(s)"
    message = (
        f"{who}. KL divergence is over the shared ids, renormalised. The probability of the rest comes to {nats:.3g} "
        "nats a token, which --max-kl counts too."
    )
    return [Notice("unshared-ids", message)]
