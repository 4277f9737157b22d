"""What to measure of a text, and what to hold the figures to."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Annotated

from onnxloss.errors import OnnxLossError, check_choice, check_count
from onnxloss.options.group import Flag, Group, at_commas
from onnxloss.options.reading import ContentOptions

_MOST_TOP_K = 1000
MEASURES = ("min_k", "min_k_pp", "fast_detect", "ifd", "bits_per_byte")  # see scoring/rows/measures.py
TOTALS = ("nll", "tokens", "loss", "perplexity")
PROBABILITY_PREFIX = "probabilities."  # with a name after it, for --keep-by

detail = functools.partial(Flag, panel="Words and tokens")
_measuring = functools.partial(Flag, panel="More figures for each row")
_keeping = functools.partial(Flag, panel="Keeping some of the rows")


def as_field(measure: str) -> str:
    """min-k++ is min_k_pp."""
    return measure.strip().lower().replace("++", "_pp").replace("-", "_")


def as_flag(measure: str) -> str:
    return measure.replace("_pp", "++").replace("_", "-")


def _check_share(flag: str, share: object) -> None:
    if share is not None and not (isinstance(share, Real) and 0 < float(share) <= 1):
        raise OnnxLossError(f"{flag} must be above 0 and at most 1, such as 0.3, and not {share!r}.")


@dataclass(frozen=True, kw_only=True)
class WindowOptions(ContentOptions):
    """None leaves a setting to the protocol."""

    window: Annotated[
        int | None,
        Flag(
            "How many tokens the model sees at once. Default: its context length, up to 2,048 (512 for a masked model, "
            "or under the llama.cpp protocol). With a causal model, a conversation, a row of ids or a text after a "
            "context gets the whole length."
        ),
    ] = None
    stride: Annotated[
        int | None, Flag("How many tokens the window moves each time, under sliding and hf. Default: half the window.")
    ] = None
    masking: Annotated[
        str | None,
        Flag(
            "For a masked model: mask each token alone (the default), or with the later pieces of its word.",
            "token|word",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("masking", "token" if self.masking is None else self.masking, ("token", "word"))


@dataclass(frozen=True, kw_only=True)
class ProtocolOptions(WindowOptions):
    """How one figure for a corpus is measured."""

    protocol: Annotated[
        str,
        Flag("Whose definition of perplexity to follow: sliding, hf, gptq, llama.cpp, lm-eval, evaluate or run-clm."),
    ] = "sliding"
    max_windows: Annotated[int | None, Flag("Stop after this many windows, for a quick estimate.")] = None
    wikitext: Annotated[bool, Flag("Undo WikiText's spacing around punctuation before scoring, as lm-eval does.")] = (
        False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_windows", self.max_windows)


@dataclass(frozen=True, kw_only=True)
class PerplexityOptions(ProtocolOptions):
    bos: Annotated[
        bool | None,
        Flag(
            "Put the BOS token in front of each text, so that its first token is scored too; or leave it out. "
            "Default: as the tokenizer does."
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(WindowOptions):
    """What each text gets."""

    bos: Annotated[bool, Flag("Put the BOS token in front of each text, so that its first token is scored too.")] = (
        False
    )
    per_word: Annotated[bool, detail("Add a list of the words to each row, with their surprisal in bits.")] = False
    per_token: Annotated[bool, detail("Add a list of the tokens to each row, with their offsets and losses.")] = False
    rank: Annotated[bool, detail("Give each token its rank, where 1 is the model's first choice.")] = False
    entropy: Annotated[bool, detail("Give each token the entropy of the prediction at its place, in nats.")] = False
    top_k: Annotated[
        int | None, detail("Give each token this many of the tokens that the model thought likeliest there.")
    ] = None
    word_boundary: Annotated[
        bool, detail("Correct each word's surprisal for the probability that the word ends there.")
    ] = False
    arrays: Annotated[
        bool, detail("Give the tokens' figures as one list of numbers for each field, and not as a list of objects.")
    ] = False
    measure: Annotated[
        str | Sequence[str] | None,
        _measuring(
            "Add these to each row: min-k, min-k++, fast-detect, ifd or bits-per-byte.",
            "A,B",
            typed=list[str],
            parse=at_commas,
        ),
    ] = None
    min_k_share: Annotated[
        float | None, _measuring("The share of a row's tokens that min-k and min-k++ take. Default: 0.2.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in at_commas(self.measure):
            if as_field(name) not in MEASURES:
                check_choice("measure", name, [as_flag(known) for known in MEASURES])
        _check_share("--min-k-share", self.min_k_share)
        if self.ids and self.bos:
            raise OnnxLossError("With --ids nothing is added to a row. Put BOS among its ids, and leave out --bos.")
        if self.ids and self.word_boundary:
            raise OnnxLossError("--word-boundary works on text. Leave it out, or leave out --ids.")
        check_count("--top-k", self.top_k)
        if (self.top_k or 0) > _MOST_TOP_K:
            raise OnnxLossError(f"--top-k lists at most {_MOST_TOP_K:,} tokens. Ask for fewer.")

    @property
    def lists_tokens(self) -> bool:
        """As objects."""
        return not self.arrays and (self.per_token or self.rank or self.entropy or self.top_k is not None)

    @property
    def measures(self) -> list[str]:
        """The fields of those that are asked for."""
        return [name for name in MEASURES if name in map(as_field, at_commas(self.measure))]

    @property
    def lists_words(self) -> bool:
        return self.per_word or self.word_boundary

    def check_measures(self, has_contexts: bool) -> None:
        """Once all that are asked for are known."""
        if self.min_k_share is not None and not {"min_k", "min_k_pp"} & set(self.measures):
            raise OnnxLossError("--min-k-share is for min-k and min-k++. Name one of them in --measure.")
        has_replies = has_contexts or self.chat or self.ids
        if "ifd" in self.measures and (not has_replies or self.turns == "all"):
            raise OnnxLossError(
                "ifd compares a reply after its prompt with the reply alone. Name the prompt with --context-field "
                "(in Python, contexts), or pass --chat without --turns all."
            )

    def refuse_for_chat(self) -> None:
        if self.bos:
            raise OnnxLossError("The chat template decides about BOS. Leave out --bos.")
        if self.lists_words:
            raise OnnxLossError("A template's markers are no words, so a conversation has none. Use --per-token.")


@dataclass(frozen=True, kw_only=True)
class FilterOptions(Group):
    min_perplexity: Annotated[float | None, _keeping("Drop the rows whose perplexity is below this.")] = None
    max_perplexity: Annotated[float | None, _keeping("Drop the rows whose perplexity is above this.")] = None
    keep_fraction: Annotated[
        float | None, _keeping("Keep this share of all rows, such as 0.3: those with the lowest perplexity.")
    ] = None
    keep_by: Annotated[
        str | None,
        _keeping(
            "The figure that the --keep flags go by: nll, tokens, loss, a measure, or perplexity. For a classifier: "
            "loss, probabilities.NAME, or a prediction that is a number.",
            "FIELD",
        ),
    ] = None
    keep_highest: Annotated[bool, _keeping("Make --keep-fraction keep the highest, and not the lowest.")] = False
    keep_above: Annotated[float | None, _keeping("Keep only the rows whose --keep-by figure is above this.")] = None
    keep_below: Annotated[float | None, _keeping("Keep only the rows whose --keep-by figure is below this.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lowest <= self.highest:  # NaN fails this too
            raise OnnxLossError("No perplexity lies between --min-perplexity and --max-perplexity.")
        _check_share("--keep-fraction", self.keep_fraction)
        known = (*TOTALS, *MEASURES, "accuracy", "prediction", f"{PROBABILITY_PREFIX}NAME")
        if self.ranked_field not in known and not self.ranked_field.startswith(PROBABILITY_PREFIX):
            check_choice("--keep-by", self.keep_by, known)
        bounds = [bound for bound in (self.keep_above, self.keep_below) if bound is not None]
        if any(map(math.isnan, bounds)) or (len(bounds) == 2 and bounds[0] >= bounds[1]):
            raise OnnxLossError("No figure lies between --keep-above and --keep-below.")
        if self.keep_fraction is None and (self.keep_highest or (self.keep_by is not None and not bounds)):
            raise OnnxLossError("--keep-by and --keep-highest say how rows are ranked. Pass --keep-fraction too.")

    @property
    def is_filtering(self) -> bool:
        return self.has_bounds or self.keep_fraction is not None

    @property
    def has_bounds(self) -> bool:
        bounds = (self.min_perplexity, self.max_perplexity, self.keep_above, self.keep_below)
        return any(bound is not None for bound in bounds)

    @property
    def ranked_field(self) -> str:
        name = "perplexity" if self.keep_by is None else self.keep_by
        return name if name.startswith(PROBABILITY_PREFIX) else as_field(name)

    @property
    def lowest(self) -> float:
        return self.min_perplexity or 0

    @property
    def highest(self) -> float:
        return math.inf if self.max_perplexity is None else self.max_perplexity


@dataclass(frozen=True, kw_only=True)
class Limits(Group):
    """What a model must stay within for its comparison to pass."""

    max_ppl_increase: Annotated[
        float | None, Flag("Exit with 1 if the perplexity rises by more than this many percent.")
    ] = None
    max_kl: Annotated[float | None, Flag("Exit with 1 if the mean KL divergence is above this.")] = None
    max_changed: Annotated[
        float | None, Flag("For classifiers: exit with 1 if more than this many percent of the predictions change.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = {
            "--max-ppl-increase": self.max_ppl_increase,
            "--max-kl": self.max_kl,
            "--max-changed": self.max_changed,
        }
        for flag, limit in limits.items():
            if limit is not None and (not isinstance(limit, Real) or math.isnan(limit)):
                raise OnnxLossError(f"{flag} must be a number, not {limit!r}.")
