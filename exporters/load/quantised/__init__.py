"""Quantised checkpoints in transformers' layout. Each format's reader turns its tensors into `Rows` of codes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load.lazy_weights import LazyWeight
from onnxloss.exporters.load.quantised import bitsandbytes, compressed_tensors, gptq, modelopt, small_floats, spool
from onnxloss.exporters.load.quantised.scheme import Scheme, Settings, UnreadableError
from onnxloss.notices import refuse_unless_allowed
from onnxloss.store import model_config
from onnxloss.store.location import WEIGHT_FORMS, Location
from onnxloss.store.manifest import CONFIG_FILE

_BY_METHOD: dict[str, Callable[[Settings], Scheme]] = {
    "gptq": gptq.gptq,
    "awq": gptq.awq,
    "auto-round": gptq.auto_round,
    "compressed-tensors": compressed_tensors.scheme,
    "modelopt": modelopt.scheme,
    "fp8": small_floats.fp8,
    "fbgemm_fp8": small_floats.fp8,
    "mxfp4": small_floats.mxfp4,
    "bitsandbytes": bitsandbytes.scheme,
}
_NOT_FOLLOWED = {
    **dict.fromkeys(("rotation", "rotation_config", "spinquant_config"), "rotates the activations as it runs"),
    "adapter": "corrects the weights as it runs",
    "weight_scale_semantics": "marks GPTQModel's own kind of FP8",
}
_CONFIG_KEYS = ("quantization_config", "compression_config")
# Those that serve only to round activations, or the cached keys and values.
_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "activation_scale"),
    *("output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point", "k_bias", "v_bias"),
)


def scheme_of(location: Location) -> Scheme | None:
    """None if its settings name no quantisation. Refuses a format that is not known, or that also rounds more."""
    settings = _settings(location)
    if not settings:
        return None
    method = str(settings.get("quant_method")).lower()
    try:
        if method not in _BY_METHOD:
            raise UnreadableError(
                f"its quant_method is {method}, and those that can be read are {', '.join(_BY_METHOD)}"
            )
        for key, effect in _NOT_FOLLOWED.items():
            if settings.get(key):
                raise UnreadableError(f"its settings have {key}, which {effect}")
        scheme = _BY_METHOD[method](settings)
    except UnreadableError as error:
        raise _cannot_read(location, error) from error
    if scheme.also_rounds:
        refuse_unless_allowed(
            "weights-only",
            f"{location} is in {scheme.name}, which also rounds its {scheme.also_rounds} as it runs. Here only its "
            "weights are measured, so the figures may be better than it gives when it is served.",
            "Measure it in the program that serves it.",
        )
    return scheme


def hide_settings(config: Any) -> None:
    """Or transformers would load the model with that format's own layers."""
    for part in (config, config.get_text_config(decoder=True)):
        for key in _CONFIG_KEYS:
            vars(part).pop(key, None)


def unpack(location: Location, scheme: Scheme, stored: dict[str, Tensor], model: torch.nn.Module) -> dict[str, Tensor]:
    """`stored` as a plain checkpoint would have it, with a lazy weight for each quantised matrix.

    `model` may have no weights yet.
    """
    if not stored:
        raise OnnxLossError(f"{location} has no {WEIGHT_FORMS[0]}. If its weights have another name, give them that.")
    left = dict(stored)
    try:
        coded = spool.on_disk(scheme.read(left))
    except UnreadableError as error:
        raise _cannot_read(location, error) from error
    if not coded:
        raise OnnxLossError(
            f"The settings of {location} say {scheme.name}, and none of its tensors is stored that way. If its weights "
            f"are plain floats, remove its quantization_config and any of {', '.join(model_config.QUANTISATION_FILES)}."
        )
    if scaling := [name for name in left if name.endswith(".scales")]:  # as AutoAWQ has after a GELU
        raise _cannot_read(location, f"{scaling[0]} scales the activations as it runs")
    if scheme.also_rounds:
        left = {name: tensor for name, tensor in left.items() if name.rpartition(".")[2] not in _ACTIVATION_SCALES}
    # Quantisers store GPT-2's matrices as Linear does, and its own layers have them the other way round.
    turned = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D)}
    turned |= {name.partition(".")[2] for name in turned}
    return left | {name: LazyWeight(rows.T if name in turned else rows) for name, rows in coded.items()}


def refuse_unplaced(location: Location, report: Mapping[str, Any]) -> None:
    """`report` is transformers'. A quantiser may rebuild a model's layers, and save them under names of its own."""
    if report["missing_keys"] and report["unexpected_keys"]:
        stored, wanted = min(report["unexpected_keys"]), min(report["missing_keys"])
        raise _cannot_read(location, f"its maker has arranged it otherwise, with {stored} and without {wanted}")


def _settings(location: Location) -> Settings:
    """Older makers put them in a file of their own."""
    config = model_config.read_json(location.fetch(CONFIG_FILE))
    for part in (config, config.get("text_config") or {}):
        for key in _CONFIG_KEYS:
            if settings := part.get(key):
                is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
                return {"quant_method": "bitsandbytes" if is_bnb else None} | settings
    for file, method in model_config.QUANTISATION_FILES.items():
        if settings := model_config.read_json(location.fetch(file)):
            return {"quant_method": method} | settings
    return {}


def _cannot_read(location: Location, reason: object) -> OnnxLossError:
    return OnnxLossError(
        f"The quantised checkpoint {location} cannot be read: {reason}. Have its maker's library save it in floating "
        "point, or in a format that docs/quantised.md lists."
    )
