"""A GGUF file's tensors, under transformers' names and in its arrangement. Each must find its place."""

from collections.abc import Iterator
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from onnxloss.exporters.load import lazy_weights, stored_weights
from onnxloss.exporters.load.gguf import blocks, rotary
from onnxloss.exporters.load.gguf.file import FLOAT_KINDS, GgufFile, Kind
from onnxloss.exporters.load.lazy_weights import LazyWeight
from onnxloss.exporters.load.quantised import spool
from onnxloss.graph.precision.quantised.coded import Rows
from onnxloss.notices import refuse_unless_allowed

_WITH_PERMUTED_HEADS = ("llama", "mixtral")
_WITH_ONE_ADDED_TO_NORMS = ("gemma2", "gemma3_text")


def state_dict(file: GgufFile, model: Any) -> dict[str, Tensor]:
    """`model` has no weights yet."""
    tensors, config = _Tensors(file), model.config
    (architecture,) = (
        key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.metadata["general.architecture"]
    )
    stored_names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    state = {}
    for name, wanted in model.named_parameters():
        owner, _, part = name.rpartition(".")
        if owner.endswith(".experts"):
            weight = _experts(tensors, f"blk.{owner.split('.')[2]}", part, config)
        else:
            stored_name = stored_names.get_name(name, (".weight", ".bias")) or name
            weight = tensors.take(f"{stored_name}.weight" if part == "sinks" else stored_name)
        if part == "weight" and isinstance(model.get_submodule(owner), Conv1D):
            weight = weight.T
        if owner.endswith("shared_expert_gate"):
            weight = weight[None] if weight.ndim == 1 else weight
        if weight.shape != wanted.shape:
            raise file.cannot_read(f"its tensor for {name} is {list(weight.shape)}, and should be {list(wanted.shape)}")
        if owner.endswith((".q_proj", ".k_proj")) and config.model_type in _WITH_PERMUTED_HEADS:
            weight = _with_halves_apart(weight, config.head_dim)
        if owner.endswith("norm") and config.model_type in _WITH_ONE_ADDED_TO_NORMS:
            weight = weight.float() - 1
        state[name] = weight
    if left := tensors.left.keys() - set(rotary.TENSORS):
        refuse_unless_allowed(
            "unused-weights",
            f"{file.title} holds {len(left)} tensor(s) that have no place in a {config.model_type} model, so the loss "
            f"is that of a model without them: {stored_weights.list_some(left)}.",
            "Give the model that it was made from.",
        )
    return state


class _Tensors:
    """Those of a file that have not been taken yet."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        for name, tensor in file.tensors.items():
            if tensor.kind not in FLOAT_KINDS and not blocks.can_read(tensor.kind):
                reason = f"its tensor {name} is of type {tensor.kind.name}, which is not known"
                raise file.cannot_read(reason, "Give a file of another type.")
        self.left: dict[str, Tensor] = {name: LazyWeight(rows) for name, rows in spool.on_disk(self._coded()).items()}
        for name, tensor in file.tensors.items():
            if name not in self.left:
                values = torch.from_numpy(tensor.data)
                self.left[name] = values.view(torch.bfloat16) if tensor.kind == Kind.BF16 else values

    def take(self, name: str) -> Tensor:
        if name not in self.left:
            raise self._file.cannot_read(f"it has no tensor {name}")
        return self.left.pop(name)

    def _coded(self) -> Iterator[tuple[str, Rows]]:
        for name, tensor in self._file.tensors.items():
            if tensor.kind not in FLOAT_KINDS:
                try:
                    yield name, Rows.of(blocks.to_coded(tensor.data, tensor.kind), tensor.shape[:-1] or (1,))
                except ValueError as error:
                    raise self._file.cannot_read(f"of its tensor {name}, {error}", "Download it again.") from error


def _with_halves_apart(weight: Tensor, head_size: int) -> Tensor:
    """llama.cpp rotates the neighbours in a head, and transformers its two halves."""
    return weight.index_select(0, torch.arange(len(weight)).reshape(-1, head_size // 2, 2).mT.reshape(-1))


def _experts(tensors: _Tensors, layer: str, part: str, config: Any) -> Tensor:
    """transformers joins the gates with the up projections. gpt-oss's alternate, and have their inputs first."""
    suffix = "bias" if part.endswith("_bias") else "weight"
    if part.startswith("down"):
        stacked = tensors.take(f"{layer}.ffn_down_exps.{suffix}")
    elif f"{layer}.ffn_gate_up_exps.{suffix}" in tensors.left:
        stacked = tensors.take(f"{layer}.ffn_gate_up_exps.{suffix}")
    else:
        pair = [tensors.take(f"{layer}.ffn_{own}_exps.{suffix}") for own in ("gate", "up")]
        stacked = torch.cat([lazy_weights.as_float32(own) for own in pair], dim=1)
    if config.model_type != "gpt_oss":
        return stacked
    if part.startswith("gate_up"):
        stacked = stacked.index_select(1, torch.arange(stacked.shape[1]).reshape(2, -1).T.reshape(-1))
    return stacked.transpose(1, 2) if suffix == "weight" else stacked
