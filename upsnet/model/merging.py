"""Making one `ModelOutput` of several: of views of the same images, or of the tiles of a large one."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.inference.tiling.blending import Blend
from upsnet.inference.tiling.grid import Tiling
from upsnet.inference.tiling.joining import join
from upsnet.model.outputs import Detections, ModelOutput, Slots
from upsnet.model.upsnet.geometry import SEMANTIC_STRIDE


def merge(views: Iterable[ModelOutput], mirrored: Iterable[bool]) -> ModelOutput:
    """The first view, with the mean of all views' semantic logits. Its instances stand.

    Views may have any size, and `mirrored` says of each whether it is flipped against the first. They are taken one at
    a time, so a generator keeps the memory of two.
    """
    pairs = zip(views, mirrored, strict=True)
    merged, _ = next(pairs)
    for seen, (view, is_mirrored) in enumerate(pairs, start=2):
        merged = merged._replace(semantic=merged.semantic.lerp(_resampled(view, is_mirrored, merged), 1 / seen))
    return merged


def stitch(batches: Iterable[ModelOutput], tiling: Tiling) -> ModelOutput:
    """One image from batches of its tiles, in the order of `tiling.windows`. They are taken one at a time."""
    blend, instances, for_ap = None, _Sightings(), None
    for raw in batches:
        blend = blend or Blend(tiling, raw.semantic.shape[1], raw.semantic.device, may_thin=True)
        for tile, logits in enumerate(raw.semantic):
            blend.add(logits)
            instances.add(raw.instances.detections(tile))
            if raw.for_ap is not None:
                for_ap = for_ap or _Sightings()
                for_ap.add(raw.for_ap.detections(tile))
    assert blend is not None
    whole = blend.logits
    semantic, top_channels = (whole, None) if isinstance(whole, Tensor) else (whole.values, whole.channels[None])
    return ModelOutput(
        semantic[None],
        torch.tensor([tiling.size], device=semantic.device),
        instances.joined(tiling, per_class=False),
        for_ap.joined(tiling, per_class=True) if for_ap else None,
        tiling.side,
        top_channels,
    )


class _Sightings:
    """The detections of tiles, end to end. Keeping small tensors for each tile would fragment the heap."""

    def __init__(self) -> None:
        self._columns: list[Tensor] = []
        self._counts: list[int] = []
        self._total = 0

    def add(self, found: Detections) -> None:
        new, start = list(vars(found).values()), self._total
        self._counts.append(len(found))
        self._total += len(found)
        if not self._columns or self._total > len(self._columns[0]):
            old, self._columns = self._columns, [part.new_empty(2 * self._total, *part.shape[1:]) for part in new]
            for column, part in zip(self._columns, old, strict=False):
                column[:start] = part[:start]
        for column, part in zip(self._columns, new, strict=True):
            column[start : self._total] = part

    def joined(self, tiling: Tiling, per_class: bool) -> Slots:
        found = Detections(*(column[: self._total] for column in self._columns))
        return Slots.of(join(found, self._counts, tiling, per_class))


def _resampled(view: ModelOutput, mirrored: bool, onto: ModelOutput) -> Tensor:
    """A view's semantic logits on the grid of another."""

    def positions(axis: int, reverse: bool) -> Tensor:
        """[B, cells]: where the cells along an axis lie in the view's padded logits, from -1 to 1."""
        centres = (torch.arange(onto.semantic.shape[2 + axis], device=onto.sizes.device) + 0.5) * SEMANTIC_STRIDE
        fraction = (centres / onto.sizes[:, axis, None]).clamp(max=1)
        pixel = (1 - fraction if reverse else fraction) * view.sizes[:, axis, None]
        return 2 * pixel / (SEMANTIC_STRIDE * view.semantic.shape[2 + axis]) - 1

    grid = torch.stack(torch.broadcast_tensors(positions(1, mirrored)[:, None], positions(0, False)[:, :, None]), -1)
    return F.grid_sample(view.semantic, grid, padding_mode="border", align_corners=False)
