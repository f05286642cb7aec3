"""A frozen backbone's maps of the images that a run scores, which validation, tuning and the evaluation share."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from upsnet.model.backbones import Backbone

MOST_BYTES = 512 << 20  # about 60 images of `small`


class ScoredMaps:
    """Keeps the maps of the first inputs until it is full. Scoring goes round them in order, so evicting gains nothing.

    It serves only a CPU. A GPU has less memory to spare, and would wait while its input is hashed.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[tuple[int, ...], bytes], list[Tensor]] = {}
        self._bytes = 0

    @contextmanager
    def serving(self, backbone: Backbone, *, keeps_more: bool = True) -> Iterator[None]:
        """Spare one of the run's backbones the inputs that are kept, during a block of inference."""
        if any(parameter.requires_grad or not parameter.is_cpu for parameter in backbone.parameters()):
            yield
            return
        compute = backbone.forward

        def forward(images: Tensor) -> list[Tensor]:
            key = tuple(images.shape), hashlib.sha256(images.permute(0, 2, 3, 1).contiguous().numpy().data).digest()
            if key in self._kept:
                return self._kept[key]
            maps = compute(images)
            if keeps_more and (total := self._bytes + sum(each.nbytes for each in maps)) <= MOST_BYTES:
                self._kept[key], self._bytes = maps, total
            return maps

        backbone.forward = forward  # type: ignore[method-assign]
        try:
            yield
        finally:
            del backbone.forward
