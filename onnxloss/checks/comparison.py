"""The result of comparing two models. docs/commands.md defines each field."""

from dataclasses import dataclass, field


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
    base_bytes: int  # the model's size on disk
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
        """How the figures were made, in one line."""
        windows = f"window {self.window:,}, stride {self.stride:,}"
        return f"{self.tokens:,} tokens; {self.protocol}, {windows}; {self.provider}"

    def table(self) -> list[tuple[str, str, str]]:
        """The figures as people read them: a name, the base's value and the other's on each line."""
        table = [
            ("", "base", "other"),
            ("Precision", self.base_precision, self.other_precision),
            ("Perplexity", f"{self.base_perplexity:.4f}", f"{self.other_perplexity:.4f}"),
            ("Bits per byte", f"{self.base_bits_per_byte:.4f}", f"{self.other_bits_per_byte:.4f}"),
            ("Tokens a second", f"{self.base_tokens_per_second:,.0f}", f"{self.other_tokens_per_second:,.0f}"),
            ("Size", f"{self.base_bytes / 1e6:,.1f} MB", f"{self.other_bytes / 1e6:,.1f} MB"),
        ]
        if self.kl_mean is None:
            return table
        stderr = "" if self.perplexity_ratio_stderr is None else f" ± {self.perplexity_ratio_stderr:.2g}"
        change = f"{self.probability_change_mean:+z.3%} (rms {self.probability_change_rms:.3%})"
        return [
            *table,
            ("Perplexity ratio", "", f"{self.perplexity_ratio:.4f}{stderr}"),
            ("KL mean", "", f"{self.kl_mean:.3g}"),
            ("KL median, 99%, max", "", f"{self.kl_median:.3g}, {self.kl_p99:.3g}, {self.kl_max:.3g}"),
            ("Top-1 agreement", "", f"{self.top1_agreement:.2%}"),
            ("Right token's probability", "", change),
        ]

    rows = table  # its name in release 0.1
