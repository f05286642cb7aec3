"""Adapting pretrained convolutions: to images with other channels, and to a size at which SGD trains them."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from upsnet.model import Backbone
from upsnet.model.layers import Conv, FrozenNorm

log = logging.getLogger(__name__)

# Sizes are root mean squares of the L2 norms of the filters, one filter per output channel. The FPN starts at 1,
# torchvision's ResNet-50 has about 0.55 and timm's 6. Going all the way to 0.55 makes timm's less stable.
TARGET_SIZE = 1.0
LARGEST_SIZE = 2.0  # weights up to this size are left as they are


def with_adapted_stems(tensors: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Return `tensors`, named as in `module`, with each first convolution adapted to its input channels there."""
    result = dict(tensors)
    for path, part in module.named_modules():
        if isinstance(part, Backbone) and part.stem_weight:
            name = f"{path}.{part.stem_weight}".lstrip(".")
            if name in tensors and tensors[name].ndim == 4:
                result[name] = adapted(tensors[name], module.get_parameter(name).shape[1])
    return result


def adapted(weight: Tensor, channels: int) -> Tensor:
    """Adapt a [O, C, k, k] weight to [O, channels, k, k], keeping its output for an image of equal channels.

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


@torch.no_grad()
def rescale_convolutions(backbone: nn.Module) -> None:
    """Shrink oversized trainable convolutions in place, and enlarge their frozen norms so that no output changes.

    A batch norm cancels the size of the convolution before it, but under SGD, weights that are c times larger learn c²
    times more slowly. timm's A1 ResNets are about eleven times larger than torchvision's. All layers share one factor,
    which keeps their relative sizes.
    """
    layers = [
        (module.weight, module.norm)
        for module in backbone.modules()
        if isinstance(module, Conv) and isinstance(module.norm, FrozenNorm) and module.weight.requires_grad
    ]
    if not layers:
        return
    squares = sum(weight.square().sum().item() for weight, _ in layers)
    size = math.sqrt(squares / sum(len(weight) for weight, _ in layers))
    if not LARGEST_SIZE < size < math.inf:  # the guard reports weights that are not finite
        return
    factor = size / TARGET_SIZE
    for weight, norm in layers:
        weight.div_(factor)
        norm.running_mean.div_(factor)
        norm.weight.mul_(factor)  # not the variance, where the norm's epsilon would change the result
    log.info(
        "Moved a factor of %.1f from the backbone's convolutions into their norms, so that SGD trains them", factor
    )
