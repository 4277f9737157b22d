"""For each task, how its models are examined and traced, and how PyTorch is asked for their losses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from onnxloss.exporters.load import behaviour, inspection
from onnxloss.exporters.load.behaviour import Behaviour
from onnxloss.exporters.recipes import masked, seq2seq
from onnxloss.exporters.reference import own_loss, torch_losses
from onnxloss.exporters.trace.wrapper import Adapter
from onnxloss.graph import token_sets
from onnxloss.graph.ops import BATCH_SEQUENCE
from onnxloss.row_answer import RowAnswer
from onnxloss.store.manifest import CAUSAL, MASKED, SEQ2SEQ


@dataclass(frozen=True)
class Recipe:
    observe: Callable[[torch.nn.Module], Behaviour]
    context_length: Callable[[torch.nn.Module], int | None]
    adapter: Callable[[torch.nn.Module], torch.nn.Module]  # what is traced
    example: Callable[[torch.Tensor, Behaviour], dict[str, Any]]  # the adapter's arguments, around some ids
    axes: list[list[str]]  # the names of the axes of its first arguments
    answer_row: Callable[..., RowAnswer]  # takes the model, the precisions to round to, and `Tensors.for_pytorch`'s row
    mark_token_sets: Callable[[ir.Model], None] = lambda core: None


def _causal_example(ids: torch.Tensor, observed: Behaviour) -> dict[str, Any]:
    positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
    return {"input_ids": ids, "position_ids": positions} if observed.takes_position_ids else {"input_ids": ids}


BY_TASK = {
    CAUSAL: Recipe(
        behaviour.observe,
        inspection.context_length,
        Adapter,
        _causal_example,
        [BATCH_SEQUENCE],
        torch_losses.answer_row,
    ),
    MASKED: Recipe(
        masked.observe,
        masked.context_length,
        masked.MaskedAdapter,
        masked.example,
        masked.AXES,
        own_loss.answer_row,
        token_sets.mark_last_steps,
    ),
    SEQ2SEQ: Recipe(
        seq2seq.observe,
        seq2seq.context_length,
        seq2seq.Seq2SeqAdapter,
        seq2seq.example,
        seq2seq.AXES,
        own_loss.answer_row,
        token_sets.mark_all_steps,
    ),
}
