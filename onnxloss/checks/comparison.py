"""What changed between two models, token by token, holding one batch of log-probabilities at a time."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxloss import progress
from onnxloss.graph.names import Want
from onnxloss.scoring import engine, perplexity
from onnxloss.scoring.engine import Answer
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity import Corpus, Method
from onnxloss.scoring.request import Request
from onnxloss.scoring.totals import Totals, exp, warn_if_guessing
from onnxloss.store.manifest import MODEL, WEIGHTS

Observer = Callable[[Request, np.ndarray, np.ndarray, np.ndarray], None]  # base losses, other losses, KL
_GROUP_TOKENS = 512
_ROWS = 16  # of log-probabilities at a time, which stay in the cache


@dataclass(frozen=True)
class Comparison:
    """The figures after `notes` need one vocabulary, and are None without it."""

    passed: bool
    base_perplexity: float
    other_perplexity: float
    base_bits_per_byte: float
    other_bits_per_byte: float
    base_tokens_per_second: float
    other_tokens_per_second: float
    base_bytes: int
    other_bytes: int
    base_precision: str
    other_precision: str
    tokens: int
    protocol: str
    window: int
    stride: int
    provider: str
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    perplexity_ratio: float | None = None
    perplexity_ratio_stderr: float | None = None
    kl_mean: float | None = None
    kl_median: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    top1_agreement: float | None = None
    probability_change_mean: float | None = None
    probability_change_rms: float | None = None

    @property
    def method(self) -> str:
        windows = f"window {self.window:,}, stride {self.stride:,}"
        return f"{self.tokens:,} tokens; {self.protocol}, {windows}; {self.provider}"

    def rows(self) -> list[tuple[str, str, str]]:
        """The figures as a table: a name, the base's value, the other's."""
        rows = [
            ("", "base", "other"),
            ("Precision", self.base_precision, self.other_precision),
            ("Perplexity", f"{self.base_perplexity:.4f}", f"{self.other_perplexity:.4f}"),
            ("Bits per byte", f"{self.base_bits_per_byte:.4f}", f"{self.other_bits_per_byte:.4f}"),
            ("Tokens a second", f"{self.base_tokens_per_second:,.0f}", f"{self.other_tokens_per_second:,.0f}"),
            ("Size", f"{self.base_bytes / 1e6:,.1f} MB", f"{self.other_bytes / 1e6:,.1f} MB"),
        ]
        if self.kl_mean is None:
            return rows
        spread = "" if self.perplexity_ratio_stderr is None else f" ± {self.perplexity_ratio_stderr:.2g}"
        change = f"{self.probability_change_mean:+.3%} (rms {self.probability_change_rms:.3%})"
        return [
            *rows,
            ("Perplexity ratio", "", f"{self.perplexity_ratio:.4f}{spread}"),
            ("KL mean", "", f"{self.kl_mean:.3g}"),
            ("KL median, 99%, max", "", f"{self.kl_median:.3g}, {self.kl_p99:.3g}, {self.kl_max:.3g}"),
            ("Top-1 agreement", "", f"{self.top1_agreement:.2%}"),
            ("Right token's probability", "", change),
        ]


class _Tally:
    """Running figures of two models, which outlive each group's log-probabilities."""

    def __init__(self, models: Sequence[Model], observe: Observer | None) -> None:
        self._models, self._observe = models, observe
        self.losses, self.gaps, self.changes = (Totals(), Totals()), Totals(), Totals()
        self.divergences: list[np.ndarray] = []
        self.agreed = 0
        self._runs: list[tuple[int, list[float]]] = []  # tokens, and each model's seconds

    def add(self, group: list[Request]) -> None:
        for request, a, b in zip(group, *self._run(group), strict=True):
            self.divergences.append(_divergence(a["log_probs"], b["log_probs"]))
            self.agreed += int((a["log_probs"].argmax(axis=1) == b["log_probs"].argmax(axis=1)).sum())
            self.losses[0].add(a["loss"])
            self.losses[1].add(b["loss"])
            self.gaps.add(b["loss"] - a["loss"])
            self.changes.add(np.exp(-b["loss"]) - np.exp(-a["loss"]))
            if self._observe is not None:
                self._observe(request, a["loss"], b["loss"], self.divergences[-1])

    def speeds(self, last: list[Request]) -> list[float]:
        """Tokens a second. A session's first run mostly claims memory, so it is left out, or made again."""
        if len(self._runs) == 1:
            self._run(last)
        tokens, seconds = zip(*self._runs[1:], strict=True)
        return (sum(tokens) / np.sum(seconds, axis=0)).tolist()

    def _run(self, group: list[Request]) -> list[list[Answer]]:
        answers, seconds = [], []
        for model in self._models:
            started = time.perf_counter()
            answers.append(model.engine.answer(group, Want.LOG_PROBS))
            seconds.append(time.perf_counter() - started)
        self._runs.append((sum(request.count for request in group), seconds))
        return answers


def by_token(
    base: Model, other: Model, documents: Iterable[str], method: Method, show: bool, observe: Observer | None
) -> Comparison:
    corpus = Corpus(documents, base.tokenizer, base.manifest.model.context, method)
    models = [model.open(Want.LOG_PROBS) for model in (base, other)]
    tally = _Tally(models, observe)
    with progress.bar("Comparing tokens", corpus.total, show) as advance:
        for group in engine.groups(corpus.requests, _GROUP_TOKENS):
            tally.add(group)
            advance(sum(request.count for request in group))
        speeds = tally.speeds(group)
    gaps, changes = tally.gaps, tally.changes
    warn_if_guessing(tally.losses[0].sum, gaps.count, base.manifest.model.vocab_size)
    kl, ratio = np.concatenate(tally.divergences), exp(gaps.mean)
    sides = [
        _side(model, exp(total.mean), corpus.bits_per_byte(total.sum), speed)
        for model, total, speed in zip(models, tally.losses, speeds, strict=True)
    ]
    return _comparison(
        sides,
        base,
        notes=_size_notes(*(model.manifest.model.vocab_size for model in models)),
        tokens=gaps.count,
        protocol=method.protocol,
        window=corpus.windows.window,
        stride=corpus.windows.stride,
        perplexity_ratio=ratio,
        perplexity_ratio_stderr=None if gaps.stderr is None else ratio * gaps.stderr,
        kl_mean=float(kl.mean(dtype=np.float64)),
        kl_median=float(np.median(kl)),
        kl_p99=float(np.quantile(kl, 0.99)),
        kl_max=float(kl.max()),
        top1_agreement=tally.agreed / gaps.count,
        probability_change_mean=changes.mean,
        probability_change_rms=math.sqrt(changes.mean_square),
    )


def by_byte(base: Model, other: Model, documents: Sequence[str], method: Method, show: bool) -> Comparison:
    results = [perplexity.measure(m.open().engine, m.tokenizer, documents, method, show) for m in (base, other)]
    sides = [
        _side(model, result.perplexity, result.bits_per_byte, result.tokens / result.seconds)
        for model, result in zip((base, other), results, strict=True)
    ]
    note = (
        "The tokenizers differ, so the models predict different tokens: only bits per byte compares. The "
        "perplexity ratio, KL divergence and top-1 agreement need one vocabulary."
    )
    how = {name: getattr(results[0], name) for name in ("tokens", "protocol", "window", "stride")}
    return _comparison(sides, base, notes=[note], **how)


def _size_notes(base: int, other: int) -> list[str]:
    if base <= other:
        return []
    return [f"The base predicts {base - other:,} id(s) that the other lacks. KL divergence leaves them out."]


def _side(model: Model, ppl: float, bits_per_byte: float, speed: float) -> dict[str, object]:
    size = sum(path.stat().st_size for name in (MODEL, WEIGHTS) if (path := model.folder / name).exists())
    figures = {"perplexity": ppl, "bits_per_byte": bits_per_byte, "tokens_per_second": speed}
    return {**figures, "bytes": size, "precision": model.manifest.options.precision}


def _comparison(sides: list[dict[str, object]], base: Model, **rest: object) -> Comparison:
    named = {f"{who}_{k}": v for who, side in zip(("base", "other"), sides, strict=True) for k, v in side.items()}
    return Comparison(passed=True, provider=base.engine.runner.options.provider, **named, **rest)  # type: ignore[arg-type]


def _divergence(base: np.ndarray, other: np.ndarray) -> np.ndarray:
    """KL(base || other) for each row, over the columns that both have."""
    width = min(base.shape[1], other.shape[1])
    result = np.empty(len(base), np.float32)
    for start in range(0, len(base), _ROWS):
        p, q = (np.maximum(x[start : start + _ROWS, :width], -1e30) for x in (base, other))
        result[start : start + _ROWS] = (np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64)
    return np.maximum(result, 0)
