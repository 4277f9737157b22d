"""What to measure of a text, and what to hold the figures to."""

import functools
import math
from dataclasses import dataclass
from numbers import Real
from typing import Annotated

from onnxloss.errors import OnnxLossError, check_choice, check_count
from onnxloss.options.group import Flag, Group
from onnxloss.options.reading import ChatOptions

_MOST_TOP_K = 1000

detail = functools.partial(Flag, panel="Words and tokens")
_keeping = functools.partial(Flag, panel="Keeping some of the rows")


@dataclass(frozen=True, kw_only=True)
class WindowOptions(ChatOptions):
    """None leaves a setting to the protocol."""

    window: Annotated[
        int | None,
        Flag(
            "How many tokens the model sees at once. Default: its context length, up to 2,048 (512 for a masked model, "
            "or under the llama.cpp protocol). With a causal model, a conversation or a text after a context gets the "
            "whole length."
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

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("--top-k", self.top_k)
        if (self.top_k or 0) > _MOST_TOP_K:
            raise OnnxLossError(f"--top-k lists at most {_MOST_TOP_K:,} tokens. Ask for fewer.")

    @property
    def lists_tokens(self) -> bool:
        return self.per_token or self.rank or self.entropy or self.top_k is not None

    @property
    def lists_words(self) -> bool:
        return self.per_word or self.word_boundary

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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lowest <= self.highest:  # NaN fails this too
            raise OnnxLossError("No perplexity lies between --min-perplexity and --max-perplexity.")
        fraction = self.keep_fraction
        if fraction is not None and not (isinstance(fraction, Real) and 0 < float(fraction) <= 1):
            raise OnnxLossError(f"--keep-fraction must be above 0 and at most 1, such as 0.3, and not {fraction!r}.")

    @property
    def is_filtering(self) -> bool:
        return (self.min_perplexity, self.max_perplexity, self.keep_fraction) != (None, None, None)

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

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, limit in (("--max-ppl-increase", self.max_ppl_increase), ("--max-kl", self.max_kl)):
            if limit is not None and (not isinstance(limit, Real) or math.isnan(limit)):
                raise OnnxLossError(f"{flag} must be a number, not {limit!r}.")
