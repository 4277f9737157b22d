"""Rotary scaling that switches with length (LongRoPE, dynamic NTK).

transformers chooses the frequencies once a batch, from its longest row, by changing a buffer. The truth is
each row alone, so here every row chooses its own. The result is compared with the original module on both
sides of the switch.
"""

import copy
from typing import Any

import torch

from onnxloss.errors import OnnxLossError


def per_row(model: torch.nn.Module) -> int | None:
    """Replace such modules' forward. Returns the length past which they switch, or None if there is none."""
    switch = None
    for module in model.modules():
        kind = str(getattr(module, "rope_type", ""))
        if "longrope" in kind or "dynamic" in kind:
            switch = _replace(module)
    return switch


def _replace(module: Any) -> int:
    unsupported = OnnxLossError(f"{type(module).__name__} switches its rotary scaling in a way that is not known")
    if not isinstance(module.rope_type, str):
        raise unsupported
    settings = module.config.rope_parameters
    dynamic = module.rope_type != "longrope"
    switch = module.original_max_seq_len if dynamic else settings["original_max_position_embeddings"]

    def original(length: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """cos and sin at positions 0, 1 and the last, and the frequencies left in the buffer."""
        fresh = copy.deepcopy(module)
        return *fresh(torch.zeros(1), torch.tensor([[0, 1, length - 1]])), fresh.inv_freq

    truths = {length: original(length) for length in (switch, switch + 1, 2 * switch)}
    (short_cos, _, short), (long_cos, long_sin, long) = truths[switch], truths[switch + 1]
    short_scale, long_scale = float(short_cos[0, 0, 0]), float(long_cos[0, 0, 0])
    if not torch.allclose(long_sin[0, 1, : len(long)], long.sin() * long_scale):
        long = short  # this module changes only the scale

    def forward(x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        length = position_ids.amax(dim=1)[:, None, None] + 1
        beyond = length > switch
        stretched = long
        if dynamic:
            size, factor = 2 * len(short), settings["factor"]
            growth = (factor * length.clamp(min=switch) / switch - (factor - 1)) ** (size / (size - 2))
            stretched = 1 / (settings["rope_theta"] * growth) ** (torch.arange(0, size, 2).float() / size)
        angles = position_ids[:, :, None].float() * torch.where(beyond, stretched, short)
        angles = torch.cat([angles, angles], dim=-1)
        scale = torch.where(beyond, long_scale, short_scale)
        return angles.cos() * scale, angles.sin() * scale

    for length, truth in truths.items():
        ours = forward(torch.zeros(1), torch.tensor([[0, 1, length - 1]]))
        for a, b in zip(ours, truth[:2], strict=True):
            if a.shape != b.shape or not torch.allclose(a, b, atol=1e-5 + 3e-7 * length):
                raise unsupported
    module.forward = forward
    return switch
