"""Can I ship this quantised, or fine-tuned, model?"""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from onnxloss.checks import compare_models
from onnxloss.checks.comparison import Comparison
from onnxloss.checks.page import Page, refuse_overwrite
from onnxloss.corpus import sources
from onnxloss.corpus.reader import Reader, ReadOptions
from onnxloss.errors import OnnxLossError, warn
from onnxloss.exporters.origin import Origin
from onnxloss.jobs.load import LoadOptions, load_model
from onnxloss.runtime.providers import RunOptions
from onnxloss.scoring import protocols
from onnxloss.scoring.arguments import as_texts
from onnxloss.scoring.model import Model
from onnxloss.scoring.windowed_corpus import PerplexityOptions
from onnxloss.store import layouts

_LONGEST_FILE_NAME = 200  # characters; the system refuses even to look for a much longer one


@dataclass(frozen=True)
class Limits:
    """What the other model must stay within for the comparison to pass."""

    max_ppl_increase: float | None = None  # percent
    max_kl: float | None = None  # of the mean

    def __post_init__(self) -> None:
        for flag, limit in (("--max-ppl-increase", self.max_ppl_increase), ("--max-kl", self.max_kl)):
            if limit is not None and (not isinstance(limit, Real) or math.isnan(limit)):
                raise OnnxLossError(f"{flag} must be a number, not {limit!r}.")

    def failures(self, comparison: Comparison) -> list[str]:
        """Each test is written so that a figure of NaN fails it."""
        failures = []
        if self.max_ppl_increase is not None and comparison.perplexity_ratio is not None:
            increase = 100 * (comparison.perplexity_ratio - 1)
            if not increase <= self.max_ppl_increase:
                failures.append(f"Perplexity rose by {increase:.3f}%, past the limit of {self.max_ppl_increase:g}%.")
        if self.max_kl is not None and comparison.kl_mean is not None and not comparison.kl_mean <= self.max_kl:
            failures.append(f"The mean KL divergence is {comparison.kl_mean:.3g}, past the limit of {self.max_kl:g}.")
        return failures


@dataclass(frozen=True)
class CompareJob:
    perplexity: PerplexityOptions
    limits: Limits
    html: Path | None = None
    show_progress: bool = False

    def __post_init__(self) -> None:
        protocol = self.perplexity.protocol
        if not protocol.weighs_tokens_equally:
            raise OnnxLossError(
                f"The {protocol.name} protocol does not weigh tokens alike, so it has no paired ratio. Use sliding."
            )


@dataclass(frozen=True)
class Side:
    """One of the two models, as the user named it."""

    model: Any
    loading: LoadOptions

    @property
    def _origin(self) -> Origin:
        return dataclasses.replace(self.loading, base=None).origin(self.model)

    @property
    def is_exported(self) -> bool:
        if self._origin.is_live:
            return isinstance(self.model, Model)
        return layouts.our_folder(self._origin.path) is not None

    @property
    def is_adapter(self) -> bool:
        origin = self._origin
        if origin.is_live or self.is_exported or layouts.onnx_file(origin.path) is not None:
            return False
        return origin.location.adapter_config_file() is not None

    def load(self) -> Model:
        """Both sides are given the one tokenizer and the one base for an adapter. Each takes what it can use."""
        if isinstance(self.model, Model):
            return self.model
        tokenizer = None if self.is_exported else self.loading.tokenizer
        base = self.loading.base if self.is_adapter else None
        return load_model(self.model, dataclasses.replace(self.loading, tokenizer=tokenizer, base=base))

    def short_name(self, loaded: Model) -> str:
        name = Path(self.model).name if isinstance(self.model, str | Path) else loaded.folder.name
        return " ".join(filter(None, (name, self.loading.subfolder, self.loading.revision)))


def compare(
    base: Any,
    other: Any,
    text: str | Path | Iterable[str],
    *,
    max_ppl_increase: float | None = None,
    max_kl: float | None = None,
    protocol: str = "sliding",
    window: int | None = None,
    stride: int | None = None,
    max_windows: int | None = None,
    wikitext: bool = False,
    html: str | Path | None = None,
    progress: bool = False,
    other_revision: str | None = None,
    other_subfolder: str | None = None,
    adapter_base: str | Path | None = None,
    **load_keywords: Any,
) -> Comparison:
    """Compare two models on a text, some documents, or the file at a `Path`. Other keywords go to `load`.

    `revision` and `subfolder` are those of `base`, and `other` has its own two. `adapter_base` is `load`'s `base`.
    """
    job = CompareJob(
        PerplexityOptions(protocols.by_name(protocol), window, stride, max_windows=max_windows, wikitext=wikitext),
        Limits(max_ppl_increase, max_kl),
        html=None if html is None else Path(html),
        show_progress=progress,
    )
    loading = LoadOptions.from_keywords(**load_keywords, base=adapter_base)
    other_loading = dataclasses.replace(loading, revision=other_revision, subfolder=other_subfolder)
    return run(Side(base, loading), Side(other, other_loading), _documents(text), job)


def run(base: Side, other: Side, documents: Iterable[str], job: CompareJob) -> Comparison:
    refuse_overwrite(job.html)
    _check_loading(base, other)
    base_model, other_model = base.load(), other.load()
    context_lengths = (model.manifest.model.context_length for model in (base_model, other_model))
    shorter_context = min(filter(None, context_lengths), default=None)
    window = job.perplexity.windowing(shorter_context).window
    perplexity_options = dataclasses.replace(job.perplexity, window=window)

    page = Page(base_model.tokenizer)
    if base_model.tokenizer.shares_vocabulary(other_model.tokenizer):
        observe = None if job.html is None else page.add_pair
        result = compare_models.by_token(
            base_model, other_model, documents, perplexity_options, job.show_progress, observe
        )
    elif job.limits != Limits() or perplexity_options.max_windows is not None:
        raise OnnxLossError(
            "The tokenizers differ, so perplexity, KL divergence and windows do not compare. Leave out "
            "--max-ppl-increase, --max-kl and --max-windows to compare bits per byte."
        )
    else:
        result = compare_models.by_byte(base_model, other_model, list(documents), perplexity_options, job.show_progress)

    failures = result.failures + job.limits.failures(result)
    result = dataclasses.replace(result, passed=not failures, failures=failures)
    if job.html is not None:
        title = f"{other.short_name(other_model)} against {base.short_name(base_model)}"
        page.write(job.html, title, result.table(), notes=[result.method, *result.notes, *failures])
    return result


def _documents(text: str | Path | Iterable[str]) -> Iterable[str]:
    if isinstance(text, Path):
        return Reader(sources.expand([text]), ReadOptions()).texts()
    if isinstance(text, str):
        as_path = Path(text[-_LONGEST_FILE_NAME:])
        if sources.format_of(as_path) and as_path.is_file():
            raise OnnxLossError(f"{text!r} would be scored as text. To read that file, pass pathlib.Path({text!r}).")
    return as_texts(text)


def _check_loading(base: Side, other: Side) -> None:
    loading = base.loading
    if loading.tokenizer is not None and base.is_exported and other.is_exported:
        raise OnnxLossError("Both models are exported folders, with their own tokenizers. Leave out --tokenizer.")
    if loading.base is not None and not base.is_adapter and not other.is_adapter:
        raise OnnxLossError("Neither model is an adapter. Leave out --adapter-base.")
    if isinstance(base.model, Model) and isinstance(other.model, Model) and loading != LoadOptions(RunOptions()):
        warn("Both models are loaded already, so the keywords for `load` have no effect.")
