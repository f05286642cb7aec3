"""Small models and labelled images for the comparisons with the reference."""

from pathlib import Path

import torch
from torchvision.ops import masks_to_boxes

from upsnet.config import load_config
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.batch import Sample, Target
from upsnet.structures.categories import VOID
from upsnet.weights.convert.classes import numbered

TINY = Path(__file__).parents[1] / "tiny.yaml"
PUBLISHED = ["model.inclusive_boxes=true", "model.rpn.round_anchors=true", "model.pixel_format=caffe"]
BALANCED = (
    *("model.detection_losses=balanced", "model.semantic_head.dice_weight=0.7", "model.class_agnostic=true"),
    *("model.box_head.layer_norm=true", "model.box_head.passes=2"),
    *("model.fpn.hidden_channels=24", "model.fpn.upsampling=bilinear"),
)
DYNAMIC = ("model.mask_head.kind=dynamic", "model.mask_head.grid=32")


def lively_model(*overrides, stuff=2, things=3):
    """A tiny model whose outputs all vary. A new one has zero offsets and biases and nearly equal scores."""
    torch.manual_seed(0)
    model = UPSNet(load_config(TINY, overrides).model, numbered(stuff, things))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if not name.startswith(("backbone.", "fpn.")):
                is_gentle = name.endswith("bias") or ".deltas." in name
                parameter.normal_(0, 0.03 if is_gentle else parameter[0].numel() ** -0.5)
    return model


def noise(height, width, seed=0):
    return torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def scene(height, width, *, objects=(), crowds=(), stuff=(), seed=0):
    """Segments are given as (class, x1, y1, x2, y2). Stuff fills its box; crowds, then objects, are ovals over it."""
    ids = torch.zeros(height, width, dtype=torch.int32)
    y, x = torch.arange(height)[:, None] + 0.5, torch.arange(width) + 0.5
    segments = [*objects, *crowds, *stuff]
    things = len(objects) + len(crowds)
    for index, (_, x1, y1, x2, y2) in reversed(list(enumerate(segments))):
        across, down = (2 * x - x1 - x2) / (x2 - x1), (2 * y - y1 - y2) / (y2 - y1)
        ids[across**2 + down**2 <= 1 if index < things else across.abs().maximum(down.abs()) <= 1] = index + 1
    boxes = masks_to_boxes(ids == torch.arange(1, things + 1)[:, None, None]) + torch.tensor([0, 0, 1, 1])
    classes = torch.tensor([VOID, *(segment[0] for segment in segments)])
    return Sample(noise(height, width, seed), Target(ids, classes, *boxes.split([len(objects), len(crowds)]), seed), "")
