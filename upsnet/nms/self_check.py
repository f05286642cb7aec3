"""A small case on which the CUDA kernels must agree with the CPU's before they are used."""

from types import ModuleType

import torch
from torch import Tensor

from upsnet.nms import launch


def disagreement(kernels: ModuleType, device: torch.device, reference: ModuleType) -> str | None:
    """The first result that `kernels` get wrong on `device`, if any."""
    expected = _results(reference, torch.device("cpu"))
    for name, found in _results(kernels, device).items():
        if not torch.allclose(found.cpu().double(), expected[name].double(), rtol=0, atol=1e-3):
            return name
    return None


def _results(kernels: ModuleType, device: torch.device) -> dict[str, Tensor]:
    """The case has ties, NaN, empty boxes, several overlap tiles, and more scores than one block sorts."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").float()

    corners = integers(0, 100, 1500, 2)
    boxes, scores = torch.cat([corners, corners + integers(0, 40, 1500, 2)], 1), integers(0, 500, 1500)
    boxes[7, 1] = scores[11] = torch.nan
    kept = launch.nms(kernels, boxes.to(device), scores.to(device), 0.5, 1500)

    logits = [integers(-200, 200, 2, 3, side, side) for side in (24, 12)]
    deltas = [integers(-8, 8, 2, 12, side, side) / 8 for side in (24, 12)]
    logits[0][1, 2, 3, 4] = torch.nan
    for level in deltas:
        # Devices round exp differently, which could tip an overlap over the threshold. They agree on exp(0).
        level[:, 2::4] = level[:, 3::4] = 0
    proposals = launch.proposals(
        kernels,
        [level.to(device) for level in logits],
        [level.to(device) for level in deltas],
        integers(16, 48, 2, 3, 2).to(device),
        [4, 8],
        integers(70, 96, 2, 2).to(device),
        pre_nms=300,
        post_nms=200,
        iou_threshold=0.5,
        min_size=0.0,
    )
    names = ["NMS indices", "NMS counts", "proposals", "scores", "counts", "non-finite counts", "degenerate counts"]
    return dict(zip(names, [*kept, *proposals], strict=True))
