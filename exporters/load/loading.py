"""Load a language model from a name, a folder or memory, as a private float32 copy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters import memory, recipes
from onnxloss.exporters.families import rwkv
from onnxloss.exporters.load import (
    adapted_classifier,
    adapter_files,
    kinds,
    lazy_weights,
    load_warnings,
    lora,
    sources,
    stored_weights,
)
from onnxloss.exporters.load.copying import private_copy
from onnxloss.exporters.load.origin import Origin
from onnxloss.exporters.load.outline import Outline
from onnxloss.notices import refuse_unless_allowed

_LEFT_UNTIED = "so we will NOT tie them"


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
    """What `load` gave, with a checkpoint's adapter merged.

    A live model's stays apart, where it can be trained. So does that of a quantised base, whose codes cannot hold it.
    """
    stays_apart = origin.is_live or origin.checkpoint.adapter is None or lazy_weights.is_quantised(model)
    return model if stays_apart else lora.merged(model)


def read_outline(origin: Origin) -> Outline:
    """In a second or so, and with no weight read. Refuses a model of another kind."""
    if origin.is_live:
        return Outline.of(load(origin))
    with _translated_errors(str(origin.checkpoint.weights)):
        source = sources.of(origin)
        config, empty = _without_weights(source, origin)
        outline = Outline.of(empty, config.dtype if isinstance(config.dtype, torch.dtype) else None)
        return outline if source.quantised_as is None else outline.quantised(source.quantised_as)


def stored_form(origin: Origin, model: torch.nn.Module) -> tuple[str | None, int | None]:
    """The name of the source's own format, and its size in that. None for a live model, or a merged adapter."""
    if origin.is_live:
        return None, None
    name, size = sources.of(origin).stored_form(model)
    if origin.checkpoint.adapter is None:
        return name, size
    if not lazy_weights.is_quantised(model):
        return None, None
    added = adapter_files.read(origin.checkpoint.adapter).weights.values()
    return f"{name} with an adapter", size + sum(weight.nbytes for weight in added)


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
        adapter_files.refuse_unless_mergeable(module.active_peft_config)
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
    location, adapter = origin.checkpoint.weights, origin.checkpoint.adapter
    with _translated_errors(str(location)), load_warnings.heard() as complaints:
        source = sources.of(origin)
        config, empty = _without_weights(source, origin)
        model, report, stored = source.load(_auto_class(config, origin), empty)
    if adapter is not None and (saved := adapter_files.read(adapter)).task is not None:
        report = adapted_classifier.without_the_heads(report, model, saved, adapter)
    stored_weights.refuse_unless_all_used(f"{location} ({config.model_type})", report, stored, model)
    kinds.refuse_doubtful_head(location, config, model)
    for complaint in complaints:
        if _LEFT_UNTIED in complaint and source.quantised_as is not None:  # its maker quantised one of a tied pair
            continue
        cause = f"While loading {location}, transformers warned: {complaint.rstrip('.')}."
        refuse_unless_allowed("loading-warning", cause, "Correct its config.json, or upgrade transformers.")
    for module in model.modules():  # only parameters stay lazy
        for key, buffer in module._buffers.items():
            module._buffers[key] = lazy_weights.values(buffer)
    if adapter is not None:
        lora.apply(model.requires_grad_(False), adapter)
    return model.requires_grad_(False)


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
        raise OnnxLossError(f"Cannot load {name}: {first_line(error)}") from error


def _without_weights(source: sources.Source, origin: Origin) -> tuple[Any, torch.nn.Module]:
    """The config, and its model on the meta device."""
    config, adapter = source.config(), origin.checkpoint.adapter
    if adapter is not None and (saved := adapter_files.read(adapter)).task is not None:
        adapted_classifier.describe(config, saved, adapter)
    auto_class = _auto_class(config, origin)
    with torch.device("meta"):
        empty = auto_class.from_config(config, attn_implementation="eager", trust_remote_code=origin.trust_remote_code)
    return config, empty


def _auto_class(config: Any, origin: Origin) -> Any:
    """Refuses a model of another kind, and an adapter that cannot serve."""
    adapter = origin.checkpoint.adapter
    needs_whole_model = adapter is not None and adapter_files.read(adapter).is_of_multimodal_model
    return recipes.BY_TASK[kinds.task_of_checkpoint(config, origin.task)].auto_class(config, needs_whole_model)
