"""Load a causal language model from a name, a folder or memory, as a private float32 copy."""

import copy
import importlib.util
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from onnxloss.errors import OnnxLossError, first_line, warn
from onnxloss.exporters import load_warnings, memory
from onnxloss.exporters.origin import Origin
from onnxloss.store import hub

_CAUSAL_ENDINGS = ("CausalLM", "LMHeadModel", "DoubleHeadsModel", "ConditionalGeneration", "Decoder")
_WRAPPER_PREFIXES = {r"_orig_mod\.": "", r"^module\.": ""}  # torch.compile and DataParallel put these in weights' names


def load(origin: Origin) -> torch.nn.Module:
    """A model that the caller may change. It shares a live model's float32 weights, and never writes them."""
    if not origin.is_live:
        model = _from_pretrained(origin)
    elif isinstance(origin.model, torch.nn.Module):
        model = _unwrapped(private_copy(origin.model))
        if isinstance(model, transformers.PreTrainedModel):
            _refuse_other_kinds(model.config, [kind.__name__ for kind in type(model).__mro__])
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


def _unwrapped(module: Any) -> torch.nn.Module:
    """Without torch.compile, DataParallel and PeftModel, at any depth. This changes `module`."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    if "_orig_mod" in module._modules:
        return _unwrapped(module._orig_mod)
    if hasattr(type(module), "get_base_model"):  # a PeftModel, whose adapters are modules inside that
        if module.active_peft_config.is_prompt_learning:
            raise OnnxLossError("This adapter puts learnt tokens before the text, which a graph of ids cannot hold.")
        return _unwrapped(module.get_base_model())
    module._compiled_call_impl = None  # what `module.compile()` sets
    compiled_forward = getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None)
    if getattr(compiled_forward, "__func__", None) is type(module).forward:  # it is bound to the user's own module
        del module.forward
    for name, child in module.named_children():
        setattr(module, name, _unwrapped(child))
    return module


def _configs(model: torch.nn.Module) -> list[Any]:
    """Those of the model and of its parts, each once."""
    configs = (getattr(module, "config", None) for module in model.modules())
    by_identity = {id(config): config for config in configs if isinstance(config, transformers.PreTrainedConfig)}
    return list(by_identity.values())


def _from_pretrained(origin: Origin) -> torch.nn.Module:
    name = str(origin.model)
    hub.config_file(name, origin.revision)  # for a name that is no model, its error is clearer than transformers'
    _look_for_other_weights(Path(name))
    try:
        with load_warnings.relayed(name):
            model, report = _read_checkpoint(origin)
            if report["missing_keys"] and any(map(_has_wrapper_prefix, report["unexpected_keys"])):
                del model
                model, report = _read_checkpoint(origin, key_mapping=_WRAPPER_PREFIXES)
    except OnnxLossError:
        raise
    except Exception as error:  # transformers, safetensors and the model's own code raise all kinds
        memory.raise_if_it_ran_out(error, f"loaded {name}")
        if "trust_remote_code" in str(error):
            raise OnnxLossError(
                f"{name} needs code from its own repository. Read that code, then pass --trust-remote-code."
            ) from error
        raise OnnxLossError(f"Cannot load {name} as a causal language model: {first_line(error)}") from error
    _refuse_random_weights(f"{name} ({model.config.model_type})", report)
    load_warnings.warn_of_unused_weights(name, report["unexpected_keys"])
    return model.requires_grad_(False)


def _read_checkpoint(origin: Origin, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the weights that were missing, unexpected or of another shape."""
    name = str(origin.model)
    is_offline = hub.out_of_reach(name)
    source = {
        "revision": origin.revision,
        "trust_remote_code": origin.trust_remote_code,
        "local_files_only": is_offline,
    }
    config = transformers.AutoConfig.from_pretrained(name, **source)
    _refuse_other_kinds(config, config.architectures or [])
    if getattr(config, "quantization_config", None):
        raise OnnxLossError(f"{name} is a quantised checkpoint. Export the floating-point one instead.")
    loader = transformers.AutoModelForCausalLM
    if config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and _is_multimodal(config):
        loader = transformers.AutoModelForImageTextToText
    return loader.from_pretrained(
        name,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        adapter_kwargs={"local_files_only": is_offline},  # where peft is installed, it looks for an adapter too
        **source,
        **options,
    )


def _has_wrapper_prefix(weight_name: str) -> bool:
    return any(re.search(prefix, weight_name) for prefix in _WRAPPER_PREFIXES)


def _refuse_random_weights(title: str, report: dict[str, Any]) -> None:
    if report["mismatched_keys"]:
        name, stored_shape, wanted_shape = min(report["mismatched_keys"])
        raise OnnxLossError(
            f"{title} stores {name} as {list(stored_shape)}, and its config.json asks for {list(wanted_shape)}. "
            "Correct the config: after tokens were added, that is its vocab_size."
        )
    if report["missing_keys"]:
        fix = "Use a checkpoint that was trained with a causal language-model head."
        if report["unexpected_keys"]:
            fix = (
                f"It has others that do not fit, such as {min(report['unexpected_keys'])}. If it was saved inside a "
                "wrapper or with an adapter, save the plain model with save_pretrained."
            )
        missing = load_warnings.list_some(report["missing_keys"])
        raise OnnxLossError(f"{title} has no weights for {missing}, which would be random. {fix}")


def _look_for_other_weights(folder: Path) -> None:
    """Those that transformers would pass over without a word."""
    if (folder / "adapter_config.json").exists() and importlib.util.find_spec("peft") is None:
        raise OnnxLossError(f"{folder} holds an adapter too. Run `pip install peft` to apply it, or move it away.")
    if (folder / "model.safetensors").exists() and (folder / "model.safetensors.index.json").exists():
        warn(f"{folder} holds both model.safetensors and shards. Only the first is read: remove whichever is stale.")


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
