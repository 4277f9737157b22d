"""Facts that can be read off a PyTorch model without running it."""

import hashlib
import itertools
import re
from typing import Any

import torch
import transformers

from onnxloss.exporters.load import lazy_weights
from onnxloss.graph.contract import IGNORE
from onnxloss.store import cache, model_config

OTHER_MODALITIES = "vision|visual|audio|image|multi_modal|mm_projector|speech"  # a pattern for their weights' names
_NUMBERS_AT_A_TIME = 2**20
_POSITION_TABLE = re.compile(r"(wpe|embed_positions|positions?_embed\w*|pos_encoding)(\.weight)?$")


def text_config(model: torch.nn.Module) -> Any:
    """The decoder's config, or None for a module from outside transformers."""
    config = getattr(model, "config", None)
    return config.get_text_config(decoder=True) if isinstance(config, transformers.PreTrainedConfig) else None


def config_document(model: Any) -> dict[str, Any]:
    """What the exported config.json holds."""
    return {"model_type": type(model).__name__} if text_config(model) is None else model.config.to_diff_dict()


def context_length(model: torch.nn.Module) -> int | None:
    config = text_config(model)
    settings = (getattr(config, key, None) for key in model_config.CONTEXT_LENGTH_KEYS)
    length = next(filter(None, settings), None)
    if not isinstance(length, int) or length < 0:
        return None
    return min(length, positions_after_padding(model) or length)


def has_position_table(model: torch.nn.Module) -> bool:
    """Whether positions are looked up in a table, so that the model cannot go on past it as a rotary one can."""
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return any(_POSITION_TABLE.search(name) and not re.search(OTHER_MODALITIES, name) for name, _ in tensors)


def valid_ids(model: torch.nn.Module, rows: list[list[int]]) -> torch.Tensor:
    """Ids or labels for a trial run, brought within a vocabulary that may be as small as DNA's."""
    ids = torch.tensor(rows)
    table = next((module for module in model.modules() if isinstance(module, torch.nn.Embedding)), None)
    size = getattr(text_config(model), "vocab_size", None) or getattr(table, "num_embeddings", None)
    return ids.where(ids == IGNORE, ids % size) if size else ids


def positions_after_padding(model: torch.nn.Module) -> int | None:
    """How many positions RoBERTa and its kin have, which count them from after the padding id."""
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return table.weight.shape[0] - table.padding_idx - 1
    return None


def longest_with_full_attention(model: Any) -> int | None:
    """BigBird's attention is sparse past this length, unless it has seen a shorter row: then it stays full for good."""
    config = model.config
    if getattr(config, "attention_type", None) != "block_sparse":
        return None
    return (5 + 2 * config.num_random_blocks) * config.block_size


def key_budget(model: torch.nn.Module) -> int | None:
    """The most tokens that a sparse indexer lets a query see. It drops the keys of any more."""
    config = text_config(model)
    budget = getattr(config, "indexer_budget", None) or getattr(config, "index_topk", None)
    tokens_per_key = (getattr(config, "compress_rates", None) or {}).get("compressed_sparse_attention", 1)
    return budget * tokens_per_key if isinstance(budget, int) else None


def fp32_modules(model: torch.nn.Module) -> list[str]:
    """Patterns for the modules that transformers keeps in fp32 when it loads a model in fp16."""
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    return sorted({name for part in model.modules() for own in lists for name in getattr(part, own, None) or ()})


def fingerprint(model: torch.nn.Module) -> str:
    """A digest of the parameters' values. Folders and unfinished runs store it, so it cannot change."""
    digest = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        rows = torch.atleast_1d(parameter.detach())
        for part in rows.split(max(_NUMBERS_AT_A_TIME // max(rows.shape[1:].numel(), 1), 1)):
            digest.update(lazy_weights.values(part).contiguous().numpy().data)
    return f"sha256:{digest.hexdigest()}"


def buffers_digest(model: torch.nn.Module) -> str:
    """`fingerprint` for the buffers, such as rotary frequencies."""
    digest = hashlib.sha256()
    for _, buffer in sorted(model.named_buffers(), key=lambda item: item[0]):
        digest.update((buffer.float() if buffer.is_floating_point() else buffer).detach().numpy().tobytes())
    return digest.hexdigest()[:16]


def settings_digest(model: torch.nn.Module) -> str:
    """Of what a model computes with besides its tensors: its config, its modules, and their plain attributes."""
    modules = []
    for name, module in model.named_modules():
        plain = {key: value for key, value in vars(module).items() if _is_plain(value)}
        modules.append((name, type(module).__qualname__, sorted(plain.items())))
    return cache.digest(config_document(model), generation_document(model), modules)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def generation_document(model: Any) -> dict[str, Any]:
    """What the exported generation_config.json holds. The lm-eval backend stops where it says."""
    config = getattr(model, "generation_config", None)
    return config.to_diff_dict() if isinstance(config, transformers.GenerationConfig) else {}


def weight_names(model: torch.nn.Module) -> dict[str, str]:
    """Each parameter's and buffer's name, mapped to the first name of the same tensor. Tied weights have several."""
    first_names: dict[int, str] = {}
    named_tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: first_names.setdefault(id(tensor), name) for name, tensor in named_tensors}


def parameter_names(model: torch.nn.Module) -> dict[str, str]:
    """`weight_names` without the buffers."""
    first_names = weight_names(model)
    return {name: first_names[name] for name, _ in model.named_parameters(remove_duplicate=False)}
