"""Running a backbone that draws random numbers, so that its dropout is a function of each image's seed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from upsnet.model.backbones.base import Backbone


def seeded_maps(backbone: Backbone, images: Tensor, seeds: Sequence[int]) -> list[Tensor]:
    """`backbone(images)`, where what is drawn for an image depends on its seed alone. Torch's generators stay as found.

    The images of one call share a generator. So a backbone that is seen to draw gets them one at a time.
    """
    if not backbone.draws:
        maps, backbone.draws = _run(backbone, images, seeds[0])
        if not backbone.draws or len(seeds) == 1:
            return maps
    singly = [_run(backbone, image, seed)[0] for image, seed in zip(images.split(1), seeds, strict=True)]
    return [torch.cat(level) for level in zip(*singly, strict=True)]


def _run(backbone: Backbone, images: Tensor, seed: int) -> tuple[list[Tensor], bool]:
    """The maps under this seed, and whether any number was drawn. A GPU's generator is on the host: nothing waits."""
    on_gpu = [generator for generator in torch.cuda.default_generators if generator.device == images.device]
    generators = [torch.default_generator, *on_gpu]
    found = [generator.get_state() for generator in generators]
    try:
        seeded = [_state(generator.manual_seed(seed)) for generator in generators]
        maps = backbone(images)
        return maps, seeded != [_state(generator) for generator in generators]
    finally:
        for generator, state in zip(generators, found, strict=True):
            generator.set_state(state)


def _state(generator: torch.Generator) -> bytes:
    return np.from_dlpack(generator.get_state()).tobytes()
