"""Greedy generation for lm-eval, which stops as its `hf` backend does. Each new token runs the whole text again."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.notices import refuse_unless_allowed
from onnxloss.runtime import question
from onnxloss.scoring.model import Model
from onnxloss.scoring.request import Request
from onnxloss.store import model_config
from onnxloss.store.model_config import GREEDY_DEFAULTS


@dataclass(frozen=True)
class Decoding:
    stop_ids: list[int]
    repetition_penalty: float


def decoding(model: Model, task_settings: dict[str, Any]) -> Decoding:
    """Refuses whatever else the task or the model asks for."""
    if task_settings["do_sample"]:
        raise OnnxLossError("The onnxloss backend generates greedily. Set do_sample=False, or use `hf`.")
    settings = model_config.generation_settings([model.folder]) | task_settings
    for name, default in GREEDY_DEFAULTS.items():
        if name in ("eos_token_id", "repetition_penalty") or settings.get(name) in (None, default):
            continue
        source = "the task" if name in task_settings else "the model's generation config"
        refuse_unless_allowed(
            "generation-settings",
            f"The onnxloss backend generates greedily, and cannot apply {name}={settings[name]} from {source}, "
            "so its texts may differ from those of `hf`.",
            f"Set {name} to {json.dumps(default)} in the task's generation_kwargs, or use `hf`.",
        )
    ids = settings.get("eos_token_id")
    stop_ids = [ids] if isinstance(ids, int) else list(ids or ())
    return Decoding(stop_ids, settings.get("repetition_penalty") or 1)


def generate(model: Model, prompt_ids: list[int], count: int, how: Decoding, stop_texts: list[str]) -> list[int]:
    """Up to `count` ids. The one that stops the text is among them."""
    generated: list[int] = []
    while len(generated) < count:
        generated.append(_likeliest_next_id(model, prompt_ids + generated, how.repetition_penalty))
        text = model.tokenizer.decode(generated)
        if generated[-1] in how.stop_ids or any(stop in text for stop in stop_texts):
            break
    return generated


def _likeliest_next_id(model: Model, ids: list[int], penalty: float) -> int:
    """As in transformers, the penalty divides an earlier id's logit, or multiplies it if it is negative."""
    any_target = np.array([0])
    request = Request(np.array(ids), positions=np.array([len(ids) - 1]), targets=any_target)
    (answer,) = model.engine.answer([request], question.LOG_PROBS)
    logits = answer["log_probs"][0].astype(np.float64) + answer["log_total"][0]
    logits[ids] = np.where(logits[ids] > 0, logits[ids] / penalty, logits[ids] * penalty)
    return int(logits.argmax())
