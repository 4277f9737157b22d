"""Read what peft saved, and refuse an adapter whose loss cannot be known. exporters/load/lora.py applies it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onnxloss.errors import OnnxLossError, first_line, require
from onnxloss.exporters import memory
from onnxloss.exporters.load import inspection, kinds, stored_weights
from onnxloss.notices import refuse_unless_allowed
from onnxloss.store import model_config
from onnxloss.store.location import Location

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."  # of the weights' names
_HEAD_NAMES = ("classifier", "score")
_TASK_BY_TYPE = {"SEQ_CLS": kinds.CLASSIFICATION, "TOKEN_CLS": kinds.TOKEN_CLASSIFICATION}
_FOR_TRAINING_ONLY = ("lorap_lr_ratio", "lorap_emb_lr", "lora_dtype", "merge_weights")  # of ms-swift and an early peft
# Each changes the base's weights by chance, or by data that is not saved. peft repeats plain "pissa" and "olora".
_UNREPEATABLE_STARTS = ("pissa_niter", "corda", "astra", "lora_ga", "loftq")


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    config: Any  # peft's
    weights: dict[str, torch.Tensor]

    @property
    def is_of_multimodal_model(self) -> bool:
        """Whether its names are those of a class such as Qwen3_5ForConditionalGeneration."""
        return any(re.search(f"language_model|{inspection.OTHER_MODALITIES}", name) for name in self.weights)

    @property
    def head(self) -> list[torch.Tensor]:
        """The matrices of a classifier's head, if it has saved one."""
        heads = (name for name in self.weights if name.removeprefix(_PREFIX).split(".")[0] in _HEAD_NAMES)
        return [self.weights[name] for name in heads if name.endswith("weight") and "lora_" not in name]

    @property
    def task(self) -> str | None:
        """None unless it brings a classifier's head. peft has no label for a masked model, so those may have any."""
        return _TASK_BY_TYPE.get(self.config.task_type) if self.head else None

    def has(self, weight_name: str) -> bool:
        return _PREFIX + weight_name in self.weights

    def fits(self, model: torch.nn.Module) -> bool:
        """Whether `model` has the parts that its names begin with."""
        return all(name.removeprefix(_PREFIX).split(".")[0] in model._modules for name in self.weights)


def read(adapter: Location) -> SavedAdapter:
    require("lora", f"The adapter in {adapter}", "peft")
    import peft

    config = _read_config(adapter)
    file = next(filter(None, map(adapter.fetch, _WEIGHT_FILES)), None)
    if file is None:
        raise OnnxLossError(f"{adapter} has no {_WEIGHT_FILES[0]}. Give the folder that peft's save_pretrained wrote.")
    try:
        weights = peft.load_peft_weights(str(file.parent), device="cpu")
    except Exception as error:  # safetensors and torch.load raise all kinds
        memory.raise_if_it_ran_out(error, f"loaded {adapter}")
        raise OnnxLossError(f"peft cannot read {file} ({first_line(error)}). Copy it again.") from error
    quantised = [
        name for name, x in weights.items() if name.endswith("weight") and not stored_weights.is_plain_float(x)
    ]
    if quantised:
        raise OnnxLossError(f"{adapter} stores {min(quantised)} quantised. Save the adapter in floating point.")
    if any("qa_outputs" in name.split(".") for name in weights):
        raise OnnxLossError(f"{adapter} was trained to find answers in a text, so it neither predicts nor classifies.")
    saved = SavedAdapter(file.parent, config, weights)
    if saved.task is not None:  # earlier releases of peft saved the head, and did not list it
        config.modules_to_save = [*dict.fromkeys([*(config.modules_to_save or ()), *_HEAD_NAMES])]
    return saved


def refuse_unless_mergeable(config: Any) -> None:
    if config.is_prompt_learning:
        raise OnnxLossError("This adapter puts learnt tokens before the text, which a graph of ids cannot hold.")


def _read_config(adapter: Location) -> Any:
    import peft

    file = adapter.adapter_config_file()
    assert file is not None
    try:
        config = peft.PeftConfig.from_pretrained(str(file.parent))
    except Exception as error:  # for one from another library or a newer peft
        cause = f"it has no peft_type {error}" if isinstance(error, KeyError) else first_line(error)
        raise OnnxLossError(f"peft cannot read {file} ({cause}). Correct it, or upgrade peft.") from error
    refuse_unless_mergeable(config)
    if getattr(config, "alora_invocation_tokens", None):
        raise OnnxLossError(f"{adapter} is active only after certain tokens, so it cannot be merged into the weights.")
    _refuse_unrepeatable_start(adapter, str(getattr(config, "init_lora_weights", "")))
    # A newer peft writes each of its new settings, and those that are not in use are null or false.
    in_use = [name for name, value in model_config.read_json(file).items() if value and name not in _FOR_TRAINING_ONLY]
    if ignored := [name for name in in_use if not hasattr(config, name)]:
        cause = f"peft ignores {', '.join(ignored)} in {file}, so it may apply the adapter otherwise than in training."
        refuse_unless_allowed("adapter-settings", cause, "Upgrade peft.")
    config.inference_mode = True
    if hasattr(config, "megatron_config"):  # with it, peft would import whichever module the file names
        config.megatron_config = None
    return config


def _refuse_unrepeatable_start(adapter: Location, start: str) -> None:
    if not start.lower().startswith(_UNREPEATABLE_STARTS):
        return
    convert = "Save it as a plain LoRA, with peft's save_pretrained(path_initial_model_for_weight_conversion=...). Or"
    raise OnnxLossError(
        f"{adapter} has init_lora_weights={start!r}, so it was trained on a changed base, which cannot be made again. "
        f"{'To score it,' if start == 'loftq' else convert} pass the changed base as --base, and set init_lora_weights "
        "to true in adapter_config.json."
    )
