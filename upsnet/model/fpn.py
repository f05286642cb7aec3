"""The feature pyramid."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import FpnConfig
from upsnet.model.layers import Conv, Norm, initialised, kaiming_uniform

STRIDES = (4, 8, 16, 32, 64)  # of P2 to P6


class FPN(nn.Module):
    def __init__(self, config: FpnConfig, inputs: Sequence[int], norm: Norm) -> None:
        super().__init__()
        conv = partial(Conv, norm=norm, init=kaiming_uniform)
        self.laterals = nn.ModuleList(conv(channels, config.channels, 1) for channels in inputs)
        self.outputs = nn.ModuleList(conv(config.channels, config.channels, 3) for _ in inputs)
        self.context = None
        if config.global_context:
            self.context = initialised(nn.Linear(inputs[-1], config.channels), kaiming_uniform)

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        """res2 to res5 -> P2 to P5, each [B, C, H / stride, W / stride]. Only the RPN needs P6, and derives it."""
        merged = self.laterals[-1](stages[-1])
        if self.context is not None:
            merged = merged + self.context(stages[-1].mean((2, 3)))[:, :, None, None]
        pyramid = [self.outputs[-1](merged)]
        for level in reversed(range(len(stages) - 1)):
            merged = self.laterals[level](stages[level]).add_(F.interpolate(merged, scale_factor=2.0))
            pyramid.insert(0, self.outputs[level](merged))
        return pyramid
