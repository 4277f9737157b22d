"""PyTorch operators that the ONNX exporter lacks, in terms of ones that it has."""

import torch
from torch import Tensor

aten = torch.ops.aten


def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    """For rotary embeddings written with complex numbers. The real view has one more axis, at the end."""
    if not x.is_complex():
        return NotImplemented
    return torch.view_as_complex(torch.view_as_real(x).unsqueeze(dim if dim >= 0 else dim - 1))


def decompose(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """This traces the program again, so it is done only where it is needed."""
    values = (node.meta.get("val") for node in program.graph.nodes)
    if not any(isinstance(x, Tensor) and x.is_complex() for x in values):
        return program
    return program.run_decompositions({aten.unsqueeze.default: _unsqueeze})
