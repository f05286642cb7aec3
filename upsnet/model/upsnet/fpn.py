"""The feature pyramid network, which is the neck between any backbone and the heads."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import FpnConfig
from upsnet.model.layers import Conv, Norm, initialised, kaiming_uniform
from upsnet.model.upsnet.geometry import LEVEL_STRIDES


class FPN(nn.Module):
    def __init__(self, config: FpnConfig, channels: Sequence[int], strides: Sequence[int], norm: Norm) -> None:
        """`channels` and `strides` are those of the backbone's maps."""
        super().__init__()
        self.strides, self.sources, self.upsampling = tuple(strides), _sources(strides), config.upsampling
        conv = partial(Conv, norm=norm, init=kaiming_uniform)

        def lateral(inputs: int) -> nn.Module:
            if (hidden := config.hidden_channels) is None or inputs <= hidden:
                return conv(inputs, config.channels, 1)
            return nn.Sequential(conv(inputs, hidden, 1), nn.ReLU(inplace=True), conv(hidden, config.channels, 1))

        self.laterals = nn.ModuleList(lateral(channels[source]) for source in self.sources)
        self.outputs = nn.ModuleList(conv(config.channels, config.channels, 3) for _ in self.sources)
        self.context = None
        if config.global_context:
            self.context = initialised(nn.Linear(channels[-1], config.channels), kaiming_uniform)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Turn the backbone's maps into P2 to P5, each [B, C, H / stride, W / stride]."""
        merged = self._lateral(maps, -1)
        if self.context is not None:
            merged = merged + self.context(maps[-1].mean((2, 3)))[:, :, None, None]
        levels = [self.outputs[-1](merged)]
        for level in reversed(range(len(LEVEL_STRIDES) - 1)):
            merged = self._add_upsampled(self._lateral(maps, level), merged)
            levels.insert(0, self.outputs[level](merged))
        return levels

    def _add_upsampled(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Add the coarser map in place. Broadcasting spares a map at inference, but would slow training or a trace."""
        if self.upsampling != "nearest" or torch.is_grad_enabled() or torch.jit.is_tracing():
            return fine.add_(F.interpolate(coarse, scale_factor=2.0, mode=self.upsampling))
        fine.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).add_(coarse[:, :, :, None, :, None])
        return fine

    def _lateral(self, maps: list[Tensor], level: int) -> Tensor:
        source = self.sources[level]
        features, stride = self.laterals[level](maps[source]), self.strides[source]
        if stride == LEVEL_STRIDES[level]:
            return features
        size = [side * stride // LEVEL_STRIDES[level] for side in features.shape[2:]]
        return F.interpolate(features, size, mode="bilinear")


def _sources(strides: Sequence[int]) -> list[int]:
    """Choose the backbone's map for each level: its own if there are four, or else the nearest in stride."""
    if len(strides) == len(LEVEL_STRIDES):
        return list(range(len(strides)))
    distances = [[abs(math.log(stride / level)) for stride in strides] for level in LEVEL_STRIDES]
    return [row.index(min(row)) for row in distances]
