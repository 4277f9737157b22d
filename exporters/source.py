"""Load a causal language model from a name, a folder or memory, as a private float32 copy."""

import copy
import hashlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.store import hub, settings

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
    shared: dict[int, Any] = {}
    for parameter in model.parameters():
        if parameter.is_meta or not parameter.is_floating_point():
            raise OnnxLossError(
                "The model has offloaded or quantised weights. Load it whole, in floating point, and use "
                "--precision int8 to quantise."
            )
        weight = parameter.detach().to("cpu", torch.float32)
        shared[id(parameter)] = torch.nn.Parameter(weight, requires_grad=False)
    for buffer in model.buffers():
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        shared[id(buffer)] = buffer.detach().to("cpu", dtype, copy=True)
    return copy.deepcopy(model, shared)


def set_implementation(model: torch.nn.Module, attention: str | None = None, experts: str | None = None) -> None:
    for config in _configs(model):
        if attention:
            config._attn_implementation = attention
        if experts:
            config._experts_implementation = experts


def text_config(model: torch.nn.Module) -> Any:
    """The decoder's settings, or None for a module from outside transformers."""
    config = getattr(model, "config", None)
    return config.get_text_config(decoder=True) if isinstance(config, transformers.PreTrainedConfig) else None


def described(model: Any) -> dict[str, Any]:
    """What config.json holds."""
    return {"model_type": type(model).__name__} if text_config(model) is None else model.config.to_diff_dict()


def context(model: torch.nn.Module) -> int | None:
    config = text_config(model)
    length = next((size for name in settings.CONTEXT_NAMES if (size := getattr(config, name, None))), None)
    if not isinstance(length, int) or length < 0:
        return None
    for name, table in model.named_modules():  # RoBERTa and its kin count from after the padding id
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return min(length, table.weight.shape[0] - table.padding_idx - 1)
    return length


def fingerprint(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        digest.update(parameter.detach().contiguous().numpy().data)
    return f"sha256:{digest.hexdigest()}"


def weight_names(model: torch.nn.Module) -> dict[str, str]:
    """Each parameter's and buffer's name, mapped to the first name of the same tensor."""
    first: dict[int, str] = {}
    tensors = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors}


def _configs(model: torch.nn.Module) -> list[Any]:
    configs = (getattr(module, "config", None) for module in model.modules())
    return list({id(c): c for c in configs if isinstance(c, transformers.PreTrainedConfig)}.values())


def _from_pretrained(origin: Origin) -> torch.nn.Module:
    name = str(origin.model)
    hub.config_file(name, origin.revision)
    how = {"revision": origin.revision, "trust_remote_code": origin.trust_remote_code}
    how["local_files_only"] = hub.out_of_reach(name)
    try:
        config = transformers.AutoConfig.from_pretrained(name, **how)
        _refuse_other_kinds(config, config.architectures or [])
        if getattr(config, "quantization_config", None):
            raise OnnxLossError(f"{name} is a quantised checkpoint. Export the floating-point one instead.")
        loader = transformers.AutoModelForCausalLM
        if config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and _is_multimodal(config):
            loader = transformers.AutoModelForImageTextToText
        model, report = loader.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **how
        )
    except OnnxLossError:
        raise
    except Exception as error:  # transformers, safetensors and the model's own code raise all kinds
        if "trust_remote_code" in str(error):
            raise OnnxLossError(
                f"{name} needs code from its own repository. Read that code, then pass --trust-remote-code."
            ) from error
        raise OnnxLossError(f"Cannot load {name} as a causal language model: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise OnnxLossError(
            f"{name} ({config.model_type}) has no weights for {', '.join(missing[:3])}"
            f"{' and more' if len(missing) > 3 else ''}, which would be random. Use a checkpoint that was "
            "trained with a causal language-model head."
        )
    return model.requires_grad_(False)


def _is_multimodal(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _refuse_other_kinds(config: Any, classes: list[str]) -> None:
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
