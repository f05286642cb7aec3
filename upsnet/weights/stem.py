"""Adapting a pretrained first convolution to images with another number of channels."""

from collections.abc import Mapping

import torch
from torch import Tensor


def with_adapted_stem(
    tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor], name: str | None
) -> dict[str, Tensor]:
    """`tensors`, with the convolution weight `name` taking as many channels as that in `wanted`."""
    if name is None or name not in tensors or tensors[name].ndim != 4:
        return dict(tensors)
    return {**tensors, name: adapted(tensors[name], wanted[name].shape[1])}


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
