"""Adapting a pretrained first convolution to images with another number of channels."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from upsnet.model import Backbone


def with_adapted_stems(tensors: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """`tensors`, named as in `module`, with each first convolution taking as many channels as it does there."""
    result = dict(tensors)
    for path, part in module.named_modules():
        if isinstance(part, Backbone) and part.stem_weight:
            name = f"{path}.{part.stem_weight}".lstrip(".")
            if name in tensors and tensors[name].ndim == 4:
                result[name] = adapted(tensors[name], module.get_parameter(name).shape[1])
    return result


def adapted(weight: Tensor, channels: int) -> Tensor:
    """[O, C, k, k] -> [O, channels, k, k], giving the same output for an image whose channels are all equal.

    More channels take the old kernels in turn, and divide each among them. Of fewer, each keeps its own kernel and gets
    an equal part of those that are left over.
    """
    old = weight.shape[1]
    if channels == old:
        return weight
    if channels < old:
        return weight[:, :channels] + weight[:, channels:].sum(1, keepdim=True) / channels
    source = torch.arange(channels) % old
    return weight[:, source] / source.bincount()[source, None, None]
