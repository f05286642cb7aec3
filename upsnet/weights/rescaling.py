"""Bringing pretrained convolutions to a size at which SGD trains them.

A batch norm cancels the size of the convolution before it, so that size is an accident of the pretraining. Under SGD it
is not harmless: weights that are c times larger get a gradient c times smaller, and so learn c² times more slowly.
timm's A1 ResNets are about eleven times larger than torchvision's. docs/reproducing.md has the measurements.
"""

import logging
import math

import torch
from torch import nn

from upsnet.model.layers import Conv, FrozenNorm

log = logging.getLogger(__name__)

# Sizes are root mean squares of the L2 norms of the filters, one filter per output channel. The FPN starts at 1,
# torchvision's ResNet-50 has about 0.55 and timm's 6. Going all the way to 0.55 makes timm's less stable.
TARGET_SIZE = 1.0
LARGEST_SIZE = 2.0  # weights up to this size are left as they are


@torch.no_grad()
def rescale_convolutions(backbone: nn.Module) -> None:
    """Shrink oversized trainable convolutions in place, and enlarge their frozen norms so that no output changes.

    All share one factor, which keeps the layers' relative sizes: those are alike in timm's and torchvision's weights.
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
