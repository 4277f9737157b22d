"""The result of comparing a model, or several, with a base. docs/compare.md defines each field."""

from dataclasses import dataclass, field
from typing import Any

from onnxloss.checks.pages import job_summary
from onnxloss.graph import precision
from onnxloss.notices import Notice
from onnxloss.scoring import tasks
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.protocols import Protocol
from onnxloss.scoring.perplexity.windows import Windowing
from onnxloss.store.manifest import CAUSAL, MODEL_FILE, QUANTISED, WEIGHTS_FILE


@dataclass(frozen=True)
class Comparison:
    """The figures from `perplexity_ratio` to `probability_change_rms` need one vocabulary, and are None without it.

    With several other models, the figures are those of the first, while `passed`, `failures` and `notices` cover all.
    """

    passed: bool
    base_perplexity: float
    other_perplexity: float
    base_bits_per_byte: float
    other_bits_per_byte: float
    base_tokens_per_second: float | None  # None for a base that was saved
    other_tokens_per_second: float
    tokens: int
    protocol: str
    window: int
    stride: int
    provider: str
    failures: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    perplexity_ratio: float | None = None
    perplexity_ratio_stderr: float | None = None
    stderr_unit: str | None = None  # what that takes as independent: "document", "window" or "token"
    kl_mean: float | None = None
    kl_mean_stderr: float | None = None
    kl_median: float | None = None
    kl_p99: float | None = None
    kl_p999: float | None = None
    kl_max: float | None = None
    kl_unshared: float | None = None  # the mean of `PairedTargets.unshared`
    top1_agreement: float | None = None
    probability_change_mean: float | None = None
    probability_change_rms: float | None = None
    base_format: str = ""  # how its weights are stored: in its source, if that is what was named
    other_format: str = ""
    base_precision: str = ""  # of the folder that ran
    other_precision: str = ""
    base_bytes: int = 0  # its size in that format
    other_bytes: int = 0
    base_bits_per_weight: float | None = None  # None if its folder does not say how many weights it has
    other_bits_per_weight: float | None = None
    kernels: str | None = None  # as on the other `Model`
    base_name: str = "base"
    other_name: str = "other"
    turns: str | None = None  # those that counted, if the documents were conversations
    max_ppl_increase: float | None = None  # the limits that it was held to
    max_kl: float | None = None
    variants: list["Comparison"] = field(default_factory=list)  # with --also, one for each other model
    task: str = CAUSAL  # for "masked", the perplexities and the bits are pseudo ones
    masking: str | None = None

    @property
    def each_model(self) -> list["Comparison"]:
        return self.variants or [self]

    @property
    def notes(self) -> list[str]:
        return [notice.message for notice in self.notices]

    @property
    def has_limits(self) -> bool:
        return self.max_ppl_increase is not None or self.max_kl is not None

    @property
    def verdict(self) -> str:
        """The outcome in one sentence."""
        failed = [variant.other_name for variant in self.each_model if not variant.passed]
        names = ", ".join(variant.other_name for variant in self.each_model)
        if failed:
            return f"FAILED: {', '.join(failed)} did not pass against {self.base_name}."
        if not self.has_limits:
            return f"MEASURED: {names} against {self.base_name}, with no limit set."
        figure = self.figure_name("perplexity")
        limits = [] if self.max_ppl_increase is None else [f"a {figure} rise of {self.max_ppl_increase:g}%"]
        limits += [] if self.max_kl is None else [f"a mean KL divergence of {self.max_kl:g}"]
        return f"PASSED: {names} stayed within {' and '.join(limits)} against {self.base_name}."

    @property
    def method(self) -> str:
        """How the figures were made, in one line."""
        methods = [variant._own_method() for variant in self.each_model]
        if len(set(methods)) == 1:
            return methods[0]
        return ". ".join(f"{own.other_name}: {method}" for own, method in zip(self.variants, methods, strict=True))

    def figure_name(self, name: str) -> str:
        return tasks.named(self.task).figure_name(name)

    def _own_method(self) -> str:
        protocol = tasks.named(self.task).method.format_map(vars(self))
        turns = f" of chat turns ({self.turns})" if self.turns else ""
        return f"{self.tokens:,} tokens{turns}; {protocol}; {self.provider}"

    def table(self) -> list[tuple[str, ...]]:
        """The figures as people read them. Each line has a figure's name, the base's value, and each other model's."""
        columns = [self._own_cells("base")]
        columns += [variant._own_cells("other") | variant._paired_cells() for variant in self.each_model]
        if len({(variant.window, f"{variant.base_bits_per_byte:.4f}") for variant in self.variants}) > 1:
            columns[0] |= dict.fromkeys(self._base_cells(), "see below")
            for column, variant in zip(columns[1:], self.variants, strict=True):
                column |= {f"{name} of the base": cell for name, cell in variant._base_cells().items()}
        if self.variants and self.has_limits:
            for column, variant in zip(columns[1:], self.variants, strict=True):
                column["Result"] = "passed" if variant.passed else "FAILED"
        names = dict.fromkeys(name for column in columns for name in column)
        return [(name, *(column.get(name, "") for column in columns)) for name in names]

    def to_dict(self) -> dict[str, Any]:
        """What --json prints."""
        document = {name: value for name, value in vars(self).items() if name != "variants"}
        document |= {"notes": self.notes, "notices": list(map(vars, self.notices))}
        return document | {"variants": [variant.to_dict() for variant in self.variants]} if self.variants else document

    def to_markdown(self) -> str:
        return job_summary.to_markdown(self.verdict, self.table(), [*self.failures, *self.notes, self.method])

    def _own_cells(self, side: str) -> dict[str, str]:
        own = {name.removeprefix(f"{side}_"): value for name, value in vars(self).items() if name.startswith(side)}
        return {
            "": own["name"],
            "Format": own["format"],
            self.figure_name("Perplexity"): f"{own['perplexity']:.4f}",
            self.figure_name("Bits per byte"): f"{own['bits_per_byte']:.4f}".replace("nan", "no text"),
            "Tokens a second": "not run" if own["tokens_per_second"] is None else f"{own['tokens_per_second']:,.0f}",
            "Size": f"{own['bytes'] / 1e6:,.1f} MB",
            "Bits per weight": "unknown" if own["bits_per_weight"] is None else f"{own['bits_per_weight']:.2f}",
        }

    def _base_cells(self) -> dict[str, str]:
        """Those that depend on the other model, whose context length and tokenizer decide what is scored."""
        cells = self._own_cells("base")
        return {name: cells[name] for name in (self.figure_name(name) for name in ("Perplexity", "Bits per byte"))}

    def _paired_cells(self) -> dict[str, str]:
        if self.kl_mean is None:
            return {}
        stderr = "" if self.perplexity_ratio_stderr is None else f" ± {self.perplexity_ratio_stderr:.2g}"
        kl_stderr = "" if self.kl_mean_stderr is None else f" ± {self.kl_mean_stderr:.2g}"
        change = f"{self.probability_change_mean:+z.3%} (rms {self.probability_change_rms:.3%})"
        return {
            self.figure_name("Perplexity ratio"): f"{self.perplexity_ratio:.4f}{stderr}",
            "KL mean": f"{self.kl_mean:.3g}{kl_stderr}",
            **({"KL of unshared ids": f"{self.kl_unshared:.3g}"} if self.kl_unshared else {}),
            "KL median, 99%": f"{self.kl_median:.3g}, {self.kl_p99:.3g}",
            "KL 99.9%, max": f"{self.kl_p999:.3g}, {self.kl_max:.3g}",
            "Top-1 agreement": f"{self.top1_agreement:.2%}",
            "Right token's probability": change,
        }


@dataclass(frozen=True)
class OwnFigures:
    """What is measured of one model alone."""

    perplexity: float
    bits_per_byte: float
    tokens_per_second: float | None


@dataclass(frozen=True)
class Description:
    """What the table says of a model before anything is measured."""

    name: str
    format: str
    precision: str
    bytes: int
    bits_per_weight: float | None

    @classmethod
    def of(cls, name: str, model: Model, was_named_by_source: bool) -> "Description":
        """A folder that computes exactly what its source says stands for that source."""
        manifest, files = model.manifest, (model.folder / name for name in (MODEL_FILE, WEIGHTS_FILE))
        form, size = manifest.precision, sum(file.stat().st_size for file in files if file.exists())
        is_its_source = precision.of(manifest).is_exact and was_named_by_source
        if (
            (is_its_source or manifest.options.precision == QUANTISED)
            and manifest.source_format
            and manifest.source_bytes
        ):
            form, size = manifest.source_format, manifest.source_bytes
        count = manifest.parameter_count
        return cls(name, form, manifest.precision, size, 8 * size / count if count else None)


def as_fields(side: str, values: OwnFigures | Description) -> dict[str, Any]:
    return {f"{side}_{name}": value for name, value in vars(values).items()}


def comparison_of(
    base: OwnFigures,
    other: OwnFigures,
    other_model: Model,
    tokens: int,
    protocol: Protocol,
    windowing: Windowing,
    notices: list[Notice],
) -> Comparison:
    return Comparison(
        passed=True,  # until the job holds it to the user's limits
        **as_fields("base", base),
        **as_fields("other", other),
        tokens=tokens,
        protocol=protocol.name,
        window=windowing.window,
        stride=windowing.stride,
        provider=other_model.engine.runner.options.provider,
        kernels=other_model.kernels,
        notices=notices,
        turns=protocol.turns,
        task=other_model.task,
        masking=protocol.masking,
    )
