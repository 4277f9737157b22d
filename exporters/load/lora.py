"""LoRA and peft's other adapters: apply one as peft does, and merge it into the weights that are exported.

The self-check compares the merged graph with the model that is not merged, so it proves the merge too.
"""

import functools
import re
from typing import Any

import torch

from onnxloss.errors import OnnxLossError
from onnxloss.exporters import memory
from onnxloss.exporters.load import adapter_files, lazy_weights, stored_weights
from onnxloss.exporters.load.copying import private_copy
from onnxloss.exporters.load.lazy_weights import LazyWeight
from onnxloss.notices import refuse_unless_allowed
from onnxloss.store.location import Location

# With save_embedding_layers, peft stores these twice. It loads the other copy, and fails if that one is missing.
_SECOND_COPIES = re.compile(r"\.modules_to_save\.\w+$|\.token_adapter\.trainable_tokens_delta$")


@torch.no_grad()
def apply(model: Any, adapter: Location) -> None:
    """Put the adapter's modules inside `model`."""
    import peft

    saved = adapter_files.read(adapter)
    title, adapted_part = f"The adapter {adapter}", model
    if not saved.fits(model) and saved.fits(model.base_model):
        adapted_part = model.base_model
        cause = f"{title} was trained on {type(adapted_part).__name__}, without the head that predicts text."
        refuse_unless_allowed("untrained-head", cause, "Use one that was trained as a language model.")
    try:
        with torch.random.fork_rng(devices=[]):  # new layers start as random, and the user's random state must stay
            _resize_as_in_training(model, saved.weights)
            adapted = peft.PeftModel(adapted_part, saved.config)
            renamed = getattr(model, "_checkpoint_conversion_mapping", {})  # as in PeftModel.from_pretrained
            report = adapted.load_adapter(
                str(saved.folder), adapted.active_adapter, torch_device="cpu", key_mapping=renamed
            )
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
                f"{title} does not fit its base: it {fault} {stored_weights.list_some(names)}. Name the right base "
                "with --base, or save the adapter again."
            )
    if _has_unfilled_rows(model):
        raise OnnxLossError(
            f"{title} adds tokens, and lacks their input or output embeddings, which would be random. Save it again "
            "with save_embedding_layers=True."
        )


def merged(adapted: Any) -> torch.nn.Module:
    """A copy of `adapted` as a plain model. Each merged matrix is a lazy weight, computed whenever it is read.

    A layer that peft cannot merge, such as one that adds a bias, is left as it is.
    """
    model: Any = private_copy(adapted)
    _merge_children(model, {})
    embed, *projections = _tables(model)
    if any(project.weight is not embed.weight for project in projections):
        model.config.tie_word_embeddings = False  # an adapter can change one of a tied pair
    return model


def _merge_children(parent: torch.nn.Module, can_merge: dict[object, bool]) -> None:
    """`can_merge` remembers what was found for each kind of layer."""
    from peft.tuners.ln_tuning.layer import LNTuningLayer
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

    for name, child in parent.named_children():
        if isinstance(child, ModulesToSaveWrapper):
            child = child.modules_to_save[child.active_adapters[0]]
        if isinstance(child, TrainableTokensWrapper):
            child = child.token_adapter
        if isinstance(child, LNTuningLayer):
            child = child.ln_tuning_layers[child.active_adapters[0]]
        if isinstance(child, BaseTunerLayer):
            base_layer = child.get_base_layer()
            kind = (type(child), type(base_layer), getattr(base_layer, "bias", None) is None)
            if kind not in can_merge:
                can_merge[kind] = _can_merge(child)
            if not can_merge[kind]:
                continue
            child = _merged_layer(child)
        _merge_children(child, can_merge)
        setattr(parent, name, child)


def _can_merge(layer: Any) -> bool:
    try:
        _merged_copy(layer)
    except (RuntimeError, ValueError, NotImplementedError) as error:
        memory.raise_if_it_ran_out(error, "merged the adapter")
        return False
    return True


def _merged_layer(layer: Any) -> torch.nn.Module:
    base_layer = private_copy(layer.get_base_layer())
    for name, weight in list(base_layer.named_parameters(recurse=False)):
        compute = functools.partial(_merged_weight, layer, name)
        merged_weight = LazyWeight(weight, compute) if weight.ndim > 1 else compute()
        setattr(base_layer, name, torch.nn.Parameter(merged_weight, requires_grad=False))
    return base_layer


def _merged_weight(layer: Any, name: str) -> torch.Tensor:
    return _merged_copy(layer).get_parameter(name).detach().contiguous()


@torch.no_grad()
def _merged_copy(layer: Any) -> torch.nn.Module:
    """peft merges in place, so it gets a copy with storage of its own."""
    layer = private_copy(layer)
    lazy_weights.replace_all(layer, lazy_weights.values)
    base_layer = layer.get_base_layer()
    for weight in base_layer.parameters():
        weight.data = weight.data.clone()
    while layer is not base_layer:  # adapters of several parameters of one module are nested
        layer.merge()
        layer = layer.base_layer
    return base_layer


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
    embed, *projections = _tables(model)
    results = [embed(torch.tensor([[len(embed.weight) - 1]]))]
    results += [project(torch.zeros(1, 1, project.weight.shape[1])) for project in projections]
    return any(result.isnan().any() for result in results)


def _tables(model: Any) -> list[Any]:
    """The embeddings, and then the output projection, which a classifier lacks."""
    return [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
