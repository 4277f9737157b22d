"""Rotary scaling that switches with length: LongRoPE and dynamic NTK.

transformers chooses the frequencies once a batch, from its longest row, by changing a buffer. The truth is
each row alone, so here every row chooses its own:

    cos, sin = scale * cos(position * frequencies), scale * sin(position * frequencies)

A row no longer than the switch takes the short frequencies and scale. For a longer one, LongRoPE has a second
fixed set, and dynamic NTK computes them from the row's length. The result is compared with the original module on
both sides of the switch.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onnxloss.errors import OnnxLossError


@dataclass(frozen=True)
class _Sample:
    """What the original module gives for a row of some length, at positions 0, 1 and the last."""

    cos: Tensor  # [1, 3, size]
    sin: Tensor
    frequencies: Tensor  # [size / 2]: those that it left in its buffer

    @classmethod
    def of(cls, module: Any, length: int) -> "_Sample":
        fresh = copy.deepcopy(module)  # it remembers its longest row
        cos, sin = fresh(torch.zeros(1), _sample_positions(length))
        return cls(cos, sin, fresh.inv_freq)

    @property
    def scale(self) -> float:
        return float(self.cos[0, 0, 0])  # cos(0) is 1


def switch_for_each_row(model: torch.nn.Module) -> int | None:
    """Replace such modules' forward. Returns the length past which they switch, or None if there is none."""
    switch = None
    for module in model.modules():
        rope_type = str(getattr(module, "rope_type", ""))
        if "longrope" in rope_type or "dynamic" in rope_type:
            switch = _replace_forward(module)
    return switch


def _replace_forward(module: Any) -> int:
    unknown = OnnxLossError(f"{type(module).__name__} switches its rotary scaling in a way that is not known")
    if not isinstance(module.rope_type, str):
        raise unknown
    settings = module.config.rope_parameters
    is_dynamic = module.rope_type != "longrope"
    switch = module.original_max_seq_len if is_dynamic else settings["original_max_position_embeddings"]

    samples = {length: _Sample.of(module, length) for length in (switch, switch + 1, 2 * switch)}
    short, long = samples[switch], samples[switch + 1]
    short_scale, long_scale = short.scale, long.scale
    sin_at_one = long.sin[0, 1, : len(long.frequencies)]
    uses_its_buffer = torch.allclose(sin_at_one, long.frequencies.sin() * long_scale)
    fixed_long_frequencies = long.frequencies if uses_its_buffer else short.frequencies  # some change only the scale

    def forward(x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        lengths = position_ids.amax(dim=1)[:, None, None] + 1  # [batch, 1, 1]
        is_long = lengths > switch
        if is_dynamic:
            long_frequencies = _dynamic_frequencies(lengths, switch, 2 * len(short.frequencies), settings)
        else:
            long_frequencies = fixed_long_frequencies
        angles = position_ids[:, :, None].float() * torch.where(is_long, long_frequencies, short.frequencies)
        angles = torch.cat([angles, angles], dim=-1)
        scale = torch.where(is_long, long_scale, short_scale)
        return angles.cos() * scale, angles.sin() * scale

    for length, sample in samples.items():
        cos, sin = forward(torch.zeros(1), _sample_positions(length))
        rounding = 1e-5 + 3e-7 * length  # an angle's rounding error grows with the position
        for found, expected in ((cos, sample.cos), (sin, sample.sin)):
            if found.shape != expected.shape or not torch.allclose(found, expected, atol=rounding):
                raise unknown
    module.forward = forward
    return switch


def _dynamic_frequencies(lengths: Tensor, switch: int, size: int, settings: Any) -> Tensor:
    """base ** (-2i / size), where base = theta * (factor * length / switch - (factor - 1)) ** (size / (size - 2))."""
    factor = settings["factor"]
    growth = (factor * lengths.clamp(min=switch) / switch - (factor - 1)) ** (size / (size - 2))
    return 1 / (settings["rope_theta"] * growth) ** (torch.arange(0, size, 2).float() / size)


def _sample_positions(length: int) -> Tensor:
    return torch.tensor([[0, 1, length - 1]])
