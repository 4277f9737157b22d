"""Load a causal language model from a name, a folder or memory, as a private float32 copy."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.store import hub

_CAUSAL_ENDINGS = ("CausalLM", "LMHeadModel", "DoubleHeadsModel", "ConditionalGeneration", "Decoder")


@dataclass(frozen=True)
class Origin:
    """Where a model comes from."""

    model: Any  # a Hub name, a folder or a torch module
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def is_live(self) -> bool:
        return isinstance(self.model, torch.nn.Module)

    @property
    def name(self) -> str | None:
        name = getattr(self.model, "name_or_path", None) if self.is_live else self.model
        if not name:
            return None
        return str(Path(name).resolve()) if Path(name).is_dir() else str(name)


def load(origin: Origin) -> torch.nn.Module:
    """A model that the caller may change. It shares a live model's float32 weights, and never writes them."""
    if origin.is_live:
        if isinstance(origin.model, transformers.PreTrainedModel):
            _refuse_other_kinds(origin.model.config, [kind.__name__ for kind in type(origin.model).__mro__])
        model = private_copy(origin.model)
    elif isinstance(origin.model, str | Path):
        model = _from_pretrained(origin)
    else:
        raise OnnxLossError(f"Expected a Hub name, a folder or a PyTorch model, and got {type(origin.model).__name__}.")
    set_implementation(model, attention="eager", experts="eager")
    for config in _configs(model):
        config.use_cache = False
        config.output_attentions = config.output_hidden_states = False
        if getattr(config, "output_router_logits", False):
            config.output_router_logits = False
    return model.eval()


def private_copy(model: torch.nn.Module) -> torch.nn.Module:
    """A float32 copy on the CPU. Its parameters share storage with the original's where they can."""
    ready_made: dict[int, Any] = {}  # deepcopy takes these, by the id of the original, in place of copying
    for parameter in model.parameters():
        if parameter.is_meta or not parameter.is_floating_point():
            raise OnnxLossError(
                "The model has offloaded or quantised weights. Load it whole, in floating point, and use "
                "--precision int8 to quantise."
            )
        weight = parameter.detach().to("cpu", torch.float32)
        ready_made[id(parameter)] = torch.nn.Parameter(weight, requires_grad=False)
    for buffer in model.buffers():
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        ready_made[id(buffer)] = buffer.detach().to("cpu", dtype, copy=True)
    return copy.deepcopy(model, ready_made)


def set_implementation(model: torch.nn.Module, attention: str | None = None, experts: str | None = None) -> None:
    """Choose among the functions that are registered with transformers' attention and experts interfaces."""
    for config in _configs(model):
        if attention:
            config._attn_implementation = attention
        if experts:
            config._experts_implementation = experts


def _configs(model: torch.nn.Module) -> list[Any]:
    """Those of the model and of its parts, each once."""
    configs = (getattr(module, "config", None) for module in model.modules())
    by_identity = {id(config): config for config in configs if isinstance(config, transformers.PreTrainedConfig)}
    return list(by_identity.values())


def _from_pretrained(origin: Origin) -> torch.nn.Module:
    name = str(origin.model)
    hub.config_file(name, origin.revision)  # for a name that is no model, its error is clearer than transformers'
    hub_options = {
        "revision": origin.revision,
        "trust_remote_code": origin.trust_remote_code,
        "local_files_only": hub.out_of_reach(name),
    }
    try:
        config = transformers.AutoConfig.from_pretrained(name, **hub_options)
        _refuse_other_kinds(config, config.architectures or [])
        if getattr(config, "quantization_config", None):
            raise OnnxLossError(f"{name} is a quantised checkpoint. Export the floating-point one instead.")
        loader = transformers.AutoModelForCausalLM
        if config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and _is_multimodal(config):
            loader = transformers.AutoModelForImageTextToText
        model, loading_info = loader.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **hub_options
        )
    except OnnxLossError:
        raise
    except Exception as error:  # transformers, safetensors and the model's own code raise all kinds
        if "trust_remote_code" in str(error):
            raise OnnxLossError(
                f"{name} needs code from its own repository. Read that code, then pass --trust-remote-code."
            ) from error
        raise OnnxLossError(f"Cannot load {name} as a causal language model: {first_line(error)}") from error
    if missing := sorted(loading_info["missing_keys"]):
        listed = ", ".join(missing[:3]) + (" and more" if len(missing) > 3 else "")
        raise OnnxLossError(
            f"{name} ({config.model_type}) has no weights for {listed}, which would be random. Use a checkpoint "
            "that was trained with a causal language-model head."
        )
    return model.requires_grad_(False)


def _is_multimodal(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _refuse_other_kinds(config: Any, classes: list[str]) -> None:
    """`classes` names the model's class and its bases, or the architectures that a config lists."""
    causal = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    if getattr(config, "is_encoder_decoder", False) and not causal.intersection(classes):
        kind = "an encoder-decoder model"
    elif classes and not any(name in causal or name.endswith(_CAUSAL_ENDINGS) for name in classes):
        kind = "a base or encoder model with no causal head"
    else:
        return
    raise OnnxLossError(
        f"This is {classes[0] if classes else config.model_type}, {kind}, so it has no next-token loss. "
        "Use a causal language model, such as one that AutoModelForCausalLM saved."
    )
