"""The form of model.onnx."""

import functools
import operator
from dataclasses import dataclass
from typing import Annotated

from onnxloss.errors import OnnxLossError
from onnxloss.options.group import Flag, Group

_OPSETS = range(18, 24)
_NEWEST_TRAINING_OPSET = 21

_form = functools.partial(Flag, panel="The form of model.onnx")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Group):
    """The field names are keys of the manifest, so they cannot change."""

    precision: Annotated[
        str,
        Flag(
            "How the weights are stored and multiplied. bf16 is exact for a bf16 checkpoint, fp16 suits a GPU, "
            "int8 is fastest on a CPU, and int4 is smallest.",
            "fp32|bf16|fp16|int8|int4",
        ),
    ] = "fp32"
    opset: Annotated[int, _form("The ONNX opset, from 18 to 23. 23 uses the standard Attention operator.")] = 18
    position_ids: Annotated[bool, _form("Take position_ids as one more input.")] = False
    token_type_ids: Annotated[
        bool, _form("Take token_type_ids as one more input, for a masked model or a token classifier.")
    ] = False
    logits: Annotated[bool, _form("Give the logits as one more output.")] = False
    with_past: Annotated[bool, _form("Take past keys and values, and give the present ones, to score in steps.")] = (
        False
    )
    long: Annotated[
        bool, _form("Use loops, so that memory is linear in the length, and only labelled positions reach the head.")
    ] = False
    int32: Annotated[bool, _form("Take int32 inputs in place of int64.")] = False
    single_file: Annotated[bool, _form("Store the weights inside model.onnx. They must be under 2 GB.")] = False
    shift: Annotated[
        bool,
        _form(
            "Score each label against its own column's logits, so that a step of one token has a loss.",
            names=("--no-shift",),
            parse=operator.not_,
        ),
    ] = True
    for_training: Annotated[bool, _form("Also write the files that onnxruntime-training loads.")] = False

    def refuse_what_cannot_be_exported(self) -> None:
        """An attached graph may have any opset."""
        if self.opset not in _OPSETS:
            raise OnnxLossError(f"Opset {self.opset} is not supported. Choose {_OPSETS[0]} to {_OPSETS[-1]}.")
        if self.for_training and (self.precision != ExportOptions.precision or self.opset > _NEWEST_TRAINING_OPSET):
            raise OnnxLossError("Training needs fp32, and an opset of 21 or lower. Leave out --precision and --opset.")
        for name in ("logits", "with_past", "for_training") if self.long else ():
            if getattr(self, name):
                raise OnnxLossError(f"--long does not combine with --{name.replace('_', '-')}. Leave out one of them.")
        if self.for_training and not self.shift:
            raise OnnxLossError("Training takes labels as transformers does. Leave out --no-shift.")
