"""Load a language model from a name, a folder or memory, as a private float32 copy."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations import peft as peft_integration
from transformers.models.auto import auto_factory

from onnxloss import patching
from onnxloss.errors import OnnxLossError, first_line, require
from onnxloss.exporters import kinds, lazy_weights, load_warnings, lora, memory, rwkv
from onnxloss.exporters.copying import private_copy
from onnxloss.exporters.origin import Origin
from onnxloss.exporters.outline import Outline
from onnxloss.notices import warn
from onnxloss.store import hub
from onnxloss.store.checkpoints import ADAPTER_CONFIG_FILE, Checkpoint

_WRAPPER_PREFIXES = {r"_orig_mod\.": "", r"^module\.": ""}  # torch.compile and DataParallel put these in weights' names


def load(origin: Origin) -> torch.nn.Module:
    """A model that the caller may change. It shares a live model's weights, and never writes them.

    An adapter is applied and not merged, so the model computes what peft does.
    """
    if not origin.is_live:
        model = _from_pretrained(origin)
    elif isinstance(origin.model, torch.nn.Module):
        model = _unwrapped(private_copy(origin.model))
        kinds.check_live_model(model, origin.task)
    else:
        raise OnnxLossError(f"Expected a Hub name, a folder or a PyTorch model, and got {type(origin.model).__name__}.")
    set_implementation(model, attention="eager", experts="eager")
    for config in _configs(model):
        config.use_cache = False
        config.output_attentions = config.output_hidden_states = False
        if getattr(config, "output_router_logits", False):
            config.output_router_logits = False
    rwkv.rescale_own_copies(model.eval())
    return model


def for_export(model: torch.nn.Module, origin: Origin) -> torch.nn.Module:
    """What `load` gave, with a checkpoint's adapter merged. A live model's stays apart, where it can be trained."""
    return model if origin.is_live or origin.checkpoint.adapter is None else lora.merged(model)


def read_outline(origin: Origin) -> Outline:
    """In a second or so, and with no weight read. Refuses a model of another kind."""
    if origin.is_live:
        return Outline.of(load(origin))
    _check_adapter(origin.checkpoint)
    with _translated_errors(str(origin.checkpoint.weights)), torch.device("meta"):
        config, auto_class, _ = _read_config(origin)
        stored_type = config.dtype if isinstance(config.dtype, torch.dtype) else None
        model = auto_class.from_config(config, attn_implementation="eager", trust_remote_code=origin.trust_remote_code)
    return Outline.of(model, stored_type)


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
        lora.refuse_unless_mergeable(module.active_peft_config)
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
    checkpoint = origin.checkpoint
    name = str(checkpoint.weights)
    _check_adapter(checkpoint)
    _warn_of_stale_weights(checkpoint.weights.folder)
    with _translated_errors(name), load_warnings.relayed(name), lazy_weights.while_loading():
        model, report = _read_checkpoint(origin)
        if report["missing_keys"] and any(map(_has_wrapper_prefix, report["unexpected_keys"])):
            del model
            model, report = _read_checkpoint(origin, key_mapping=_WRAPPER_PREFIXES)
    _refuse_random_weights(f"{name} ({model.config.model_type})", report)
    load_warnings.warn_of_unused_weights(name, report["unexpected_keys"])
    for module in model.modules():  # only parameters stay lazy
        for key, buffer in module._buffers.items():
            module._buffers[key] = lazy_weights.values(buffer)
    if checkpoint.adapter == checkpoint.weights:
        warn(
            f"{name} holds both a whole model and an adapter. As in transformers, the adapter is applied to it. "
            f"If the adapter has been merged already, the scores are wrong: remove {ADAPTER_CONFIG_FILE}."
        )
    if checkpoint.adapter is not None:
        model = lora.apply(model.requires_grad_(False), checkpoint.adapter)
    return model.requires_grad_(False)


def _check_adapter(checkpoint: Checkpoint) -> None:
    if checkpoint.adapter is not None:
        require("lora", f"The adapter in {checkpoint.adapter}", "peft")
        lora.read_config(checkpoint.adapter)


@contextlib.contextmanager
def _translated_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OnnxLossError:
        raise
    except Exception as error:  # transformers, safetensors and the model's own code raise all kinds
        memory.raise_if_it_ran_out(error, f"loaded {name}")
        if "trust_remote_code" in str(error):
            raise OnnxLossError(
                f"{name} needs code from its own repository. Read that code, then pass --trust-remote-code."
            ) from error
        raise OnnxLossError(f"Cannot load {name} as a language model: {first_line(error)}") from error


def _read_config(origin: Origin) -> tuple[Any, Any, dict[str, Any]]:
    """The config, the class that loads the model, and the keywords that find its files. Refuses another kind."""
    location = origin.checkpoint.weights
    keywords = {
        "revision": location.revision,
        "subfolder": location.subfolder or "",
        "trust_remote_code": origin.trust_remote_code,
        "local_files_only": hub.out_of_reach(location.name),
    }
    config = transformers.AutoConfig.from_pretrained(location.name, **keywords)
    task = kinds.task_of_checkpoint(config, origin.task)
    if getattr(config, "quantization_config", None):
        fix = "Pass the floating-point one as --base" if origin.checkpoint.adapter else "Export the floating-point one"
        raise OnnxLossError(f"{location} is a quantised checkpoint. {fix} instead.")
    return config, kinds.auto_class(config, task), keywords


def _read_checkpoint(origin: Origin, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the weights that were missing, unexpected or of another shape."""
    _, auto_class, keywords = _read_config(origin)
    with _adapters_hidden():
        return auto_class.from_pretrained(
            origin.checkpoint.weights.name,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            **keywords,
            **options,
        )


@contextlib.contextmanager
def _adapters_hidden() -> Iterator[None]:
    """transformers would apply an adapter that lies beside the weights, with none of the checks of `lora.apply`."""
    with contextlib.ExitStack() as stack:
        for module in (auto_factory, peft_integration):
            stack.enter_context(patching.replaced(module, "find_adapter_config_file", lambda *_, **__: None))
        yield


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
        fix = "Use a checkpoint that was trained with a language-model head."
        if report["unexpected_keys"]:
            fix = (
                f"It has others that do not fit, such as {min(report['unexpected_keys'])}. If it was saved inside a "
                "wrapper or with an adapter, save the plain model with save_pretrained."
            )
        missing = load_warnings.list_some(report["missing_keys"])
        raise OnnxLossError(f"{title} has no weights for {missing}, which would be random. {fix}")


def _warn_of_stale_weights(folder: Path) -> None:
    if (folder / "model.safetensors").exists() and (folder / "model.safetensors.index.json").exists():
        warn(f"{folder} holds both model.safetensors and shards. Only the first is read: remove whichever is stale.")
