"""LoRA and peft's other adapters: apply one as peft does, and merge it into the weights that are exported.

The self-check compares the merged graph with the model that is not merged, so it proves the merge too.
"""

import functools
import re
import warnings
from typing import Any

import torch

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters import lazy_weights, load_warnings, memory
from onnxloss.exporters.copying import private_copy
from onnxloss.exporters.lazy_weights import LazyWeight
from onnxloss.notices import warn
from onnxloss.store.checkpoints import Location

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# With save_embedding_layers, peft stores these twice. It loads the other copy, and fails if that one is missing.
_SECOND_COPIES = re.compile(r"\.modules_to_save\.\w+$|\.token_adapter\.trainable_tokens_delta$")
_IGNORED_SETTINGS = re.compile(r"Unexpected keyword arguments \[(.*?)\]")


def read_config(adapter: Location) -> Any:
    """Refuses an adapter that no graph of ids can hold."""
    import peft

    config_file = adapter.adapter_config_file()
    assert config_file is not None
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            config = peft.PeftConfig.from_pretrained(str(config_file.parent))
    except Exception as error:  # for one from another library or a newer peft
        cause = f"it has no peft_type {error}" if isinstance(error, KeyError) else first_line(error)
        raise OnnxLossError(f"peft cannot read {config_file} ({cause}). Correct it, or upgrade peft.") from error
    for ignored in filter(None, (_IGNORED_SETTINGS.match(str(warning.message)) for warning in caught)):
        warn(f"peft ignores {ignored[1]} in {config_file}, so it may apply the adapter wrongly. Upgrade peft.")
    refuse_unless_mergeable(config)
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise OnnxLossError(f"{adapter} was trained for {config.task_type}, so it does not predict text.")
    if getattr(config, "alora_invocation_tokens", None):
        raise OnnxLossError(f"{adapter} is active only after certain tokens, so it cannot be merged into the weights.")
    config.inference_mode = True
    if hasattr(config, "megatron_config"):  # with it, peft would import whichever module the file names
        config.megatron_config = None
    return config


def refuse_unless_mergeable(config: Any) -> None:
    if config.is_prompt_learning:
        raise OnnxLossError("This adapter puts learnt tokens before the text, which a graph of ids cannot hold.")


@torch.no_grad()
def apply(model: Any, adapter: Location) -> torch.nn.Module:
    """`model` with the adapter's modules inside it."""
    import peft

    config = read_config(adapter)
    weights_file = next(filter(None, map(adapter.fetch_optional, _WEIGHT_FILES)), None)
    if weights_file is None:
        raise OnnxLossError(f"{adapter} has no {_WEIGHT_FILES[0]}. Give the folder that peft's save_pretrained wrote.")
    title = f"The adapter {adapter}"
    try:
        with torch.random.fork_rng(devices=[]):  # new layers start as random, and the user's random state must stay
            _resize_as_in_training(model, peft.load_peft_weights(str(weights_file.parent), device="cpu"))
            adapted = peft.PeftModel(model, config)
            report = adapted.load_adapter(str(weights_file.parent), adapted.active_adapter, torch_device="cpu")
    except Exception as error:  # peft raises all kinds
        memory.raise_if_it_ran_out(error, f"loaded {adapter}")
        cause = " ".join(str(error).split())[:400]
        raise OnnxLossError(
            f"{title} does not fit its base. Name the right one with --base. peft said: {cause}"
        ) from error
    unexpected = [name for name in report.unexpected_keys if not _SECOND_COPIES.search(name)]
    for names, fault in ((report.missing_keys, "lacks weights for"), (unexpected, "has no place for")):
        if names:
            raise OnnxLossError(
                f"{title} does not fit its base: it {fault} {load_warnings.list_some(names)}. Name the right base with "
                "--base, or save the adapter again."
            )
    if _has_unfilled_rows(model):
        raise OnnxLossError(
            f"{title} adds tokens, and lacks their input or output embeddings, which would be random. Save it again "
            "with save_embedding_layers=True."
        )
    return adapted.get_base_model()


def merged(adapted: Any) -> torch.nn.Module:
    """A copy of `adapted` as a plain model. Each merged matrix is a lazy weight, computed whenever it is read."""
    model: Any = private_copy(adapted)
    _merge_children(model)
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        model.config.tie_word_embeddings = False  # an adapter can change one of a tied pair
    return model


def _merge_children(parent: torch.nn.Module) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

    for name, child in parent.named_children():
        if isinstance(child, ModulesToSaveWrapper):
            child = child.modules_to_save[child.active_adapters[0]]
        if isinstance(child, TrainableTokensWrapper):
            child = child.token_adapter
        if isinstance(child, BaseTunerLayer):
            child = _merged_layer(child)
        _merge_children(child)
        setattr(parent, name, child)


def _merged_layer(layer: Any) -> torch.nn.Module:
    base_layer = private_copy(layer.get_base_layer())
    for name, weight in list(base_layer.named_parameters(recurse=False)):
        compute = functools.partial(_merged_weight, layer, name)
        merged_weight = LazyWeight(weight, compute) if weight.ndim > 1 else compute()
        setattr(base_layer, name, torch.nn.Parameter(merged_weight, requires_grad=False))
    return base_layer


@torch.no_grad()
def _merged_weight(layer: Any, name: str) -> torch.Tensor:
    """peft merges in place, so it gets a copy with storage of its own."""
    layer = private_copy(layer)
    lazy_weights.replace_all(layer, lazy_weights.values)
    base_layer = layer.get_base_layer()
    for weight in base_layer.parameters():
        weight.data = weight.data.clone()
    while layer is not base_layer:  # adapters of several parameters of one module are nested
        try:
            layer.merge()
        except (RuntimeError, ValueError, NotImplementedError) as error:
            memory.raise_if_it_ran_out(error, "merged the adapter")
            raise OnnxLossError(
                f"peft cannot merge this adapter ({first_line(error)}). Load it with peft, and pass that model to "
                "onnxloss.export in Python, which keeps the adapter apart."
            ) from error
        layer = layer.base_layer
    return base_layer.get_parameter(name).detach().contiguous()


def _resize_as_in_training(model: Any, adapter_weights: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens stores whole embeddings, of their new size.

    The new rows are NaN until it fills them, so that `_has_unfilled_rows` can find any that peft would leave random.
    """
    old_size = len(model.get_input_embeddings().weight)
    table_names = [name for name, module in model.named_modules() if module in _tables(model)]
    is_table = re.compile(rf"\.({'|'.join(map(re.escape, table_names))})(\.token_adapter)?(\.base_layer)?\.weight$")
    new_size = max((len(weight) for name, weight in adapter_weights.items() if is_table.search(name)), default=old_size)
    if new_size == old_size:
        return
    model.resize_token_embeddings(new_size, mean_resizing=False)
    for table in _tables(model):
        rows = lazy_weights.values(table.weight.detach())
        rows[old_size:] = torch.nan
        table.weight.data = rows


def _has_unfilled_rows(model: Any) -> bool:
    embed, project = _tables(model)
    last_embedding = embed(torch.tensor([[len(embed.weight) - 1]]))
    return bool(last_embedding.isnan().any() or project(torch.zeros(1, 1, project.weight.shape[1])).isnan().any())


def _tables(model: Any) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()
