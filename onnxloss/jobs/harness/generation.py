"""What a task's generation_kwargs mean, as lm-eval's `hf` backend takes them."""

import json
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from onnxloss.errors import OnnxLossError, check_count
from onnxloss.notices import refuse_unless_allowed
from onnxloss.scoring.generation.decoding import Decoding
from onnxloss.scoring.generation.stopping import Stopping
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.model_config import GREEDY_DEFAULTS, SAMPLING_DEFAULTS

_APPLIED = (
    *("until", "max_gen_toks", "max_length", "eos_token_id", "repetition_penalty"),
    *("do_sample", "temperature", "top_k", "top_p", "seed"),
)
# None of these changes a text of one beam.
_HARMLESS = ("use_cache", "cache_implementation", "pad_token_id", "early_stopping", "length_penalty")
_OTHER_DEFAULTS = {"num_return_sequences": 1, "presence_penalty": 0, "frequency_penalty": 0}


def stopping(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> Stopping:
    ids, eos_id = settings.get("eos_token_id"), tokenizer.facts.eos_token_id
    until = [stop for stop in settings["until"] if stop is not None]
    if not all(isinstance(stop, str) for stop in until):
        raise OnnxLossError(f'until must be a text or a list of texts, such as ["Question:"], and not {until!r}.')
    texts = until + ([] if eos_id is None else [tokenizer.decode([eos_id])])
    listed = [] if ids is None else ids if isinstance(ids, list | tuple) else [ids]
    if not all(isinstance(own, Real) for own in listed):
        raise OnnxLossError(f"eos_token_id must be an id or a list of ids, and not {ids!r}.")
    return Stopping(tokenizer, list(listed), list(filter(None, texts)))


def most_new_tokens(settings: Mapping[str, Any], prompt_length: int, context_length: int) -> int:
    check_count("max_gen_toks", settings["max_gen_toks"])
    check_count("max_length", length := settings.get("max_length"))
    if length is not None and length <= prompt_length:
        raise OnnxLossError(
            f"max_length is {length:,}, and counts the prompt, which has {prompt_length:,} tokens. Raise it, or set "
            "it to null and use max_gen_toks."
        )
    return settings["max_gen_toks"] if length is None else min(length, context_length) - prompt_length


def decoding(settings: Mapping[str, Any], of_the_task: Mapping[str, Any]) -> Decoding:
    """`settings` are the model's, with those of the task over them. Refuses whatever else they ask for."""
    samples = settings["do_sample"]
    if not isinstance(samples, bool):
        raise OnnxLossError(f"do_sample must be true or false, and not {samples!r}.")
    _refuse_the_rest(settings, of_the_task, samples)
    penalty = _number(settings, "repetition_penalty", default=1)
    if not samples:
        return Decoding(penalty)
    if not settings.get("temperature"):
        raise OnnxLossError("do_sample needs a temperature above 0. Add one, as in --gen-kwargs temperature=0.7.")
    top_k = settings.get("top_k", SAMPLING_DEFAULTS["top_k"])
    check_count("top_k", top_k, least=0)
    check_count("seed", settings.get("seed"), least=0)
    return Decoding(penalty, _number(settings, "temperature", 1), top_k or 0, _number(settings, "top_p", 1, most=1))


def _number(settings: Mapping[str, Any], name: str, default: float, most: float = math.inf) -> float:
    value = default if settings.get(name) is None else settings[name]
    if not isinstance(value, Real) or not 0 < float(value) <= most or math.isinf(value):
        limit = "" if math.isinf(most) else f" and at most {most}"
        raise OnnxLossError(f"{name} must be a number above 0{limit}, and not {value!r}.")
    return float(value)


def _refuse_the_rest(settings: Mapping[str, Any], of_the_task: Mapping[str, Any], samples: bool) -> None:
    defaults = GREEDY_DEFAULTS | SAMPLING_DEFAULTS | _OTHER_DEFAULTS
    for name, value in settings.items():
        has_no_effect = name in _HARMLESS or (name in SAMPLING_DEFAULTS and not samples)
        if name in _APPLIED or has_no_effect or value in (None, defaults.get(name)):
            continue
        source = "the task" if name in of_the_task else "the model's generation config"
        refuse_unless_allowed(
            "generation-settings",
            f"The onnxloss backend cannot apply {name}={value} from {source}, so its texts may not be the ones that "
            "were asked for.",
            f"Set {name} to {json.dumps(defaults.get(name))} in --gen-kwargs or the task's generation_kwargs, or use "
            "`hf`.",
        )
