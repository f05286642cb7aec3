"""`model.mask_head.kind=dynamic`: masks of any shape, from a coarse map for each box and fine maps of the whole image.

The fine maps are the logit T that a pixel belongs to any thing, and an embedding E, which is learnt at stride 2 and
includes each pixel's own colour. A small U-Net reads a box with a margin around it, its frame. It gives a coarse logit
C that says which object is meant, and how far to trust the embedding, A. At any point p,

    first(p) = C(p) + log sigmoid(T(p))
    mask(p)  = first(p) - A(p) |E(p) - e|^2        where e is the mean of E over the mask, starting from `first`

so each object is its own filter on E. Objects that cross have nearly the same box, so the U-Net draws two: one that
falls to the right, if there is a choice, and one that rises. Masks then decide which detections are duplicates.

Shapes: B images of H x W pixels, R boxes, S x S coarse cells, G x G points of a mask, D slots, C channels.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from upsnet.config import ModelConfig
from upsnet.model.layers import Conv, Norm, normal
from upsnet.model.upsnet.box_head import BoxSlots, Rois
from upsnet.model.upsnet.geometry import LEVEL_STRIDES, Pyramid
from upsnet.model.upsnet.mask_nms import expected_iou, is_duplicate
from upsnet.model.upsnet.panoptic_loss import Drawn, Instances, shuffled_objects
from upsnet.model.upsnet.sampling import boxes_at, normal_noise, reads_for_free, slots_to_compute
from upsnet.model.upsnet.targets import Targets
from upsnet.operators.boxes import bin_centres, centres, clip, iou, sides
from upsnet.operators.roi_pooling import roi_align
from upsnet.structures.arrays import beside
from upsnet.structures.batch import Losses
from upsnet.structures.categories import VOID, Categories
from upsnet.structures.outputs import Detections

EMBEDDING_CHANNELS = 4  # besides the colours
MARGIN, LEAST_MARGIN = 0.12, 2  # of a frame: a fraction of the box's reach, plus pixels
JITTER = 0.12  # the largest standard deviation of a labelled box's edges in training, as a fraction of its reach
RIVAL_IOU = 0.5  # of two boxes, from which either object may be taken for the other
TAUGHT_WEIGHT = 2  # of the loss of a mask whose e comes from the true one
_GAIN = 3  # on the output layers, whose weights could not grow large enough in a few hundred steps
_COLOR_GAIN = 0.5  # at the start
_MEAN_SHIFTS = 2

_Known = dict[int, tuple[Tensor, Tensor]]  # each image's boxes [R, 4], and their masks


class FineMaps(NamedTuple):
    regions: Tensor  # [B, C, H / 4, W / 4]: what the U-Net reads
    embedding: Tensor  # float32 [B, 4, H / 2, W / 2]
    is_thing: Tensor  # float32 [B, 1, H, W]: T
    images: Tensor  # float32 [B, image channels, H, W]


class RegionNet(nn.Module):
    """A U-Net of three levels. Its coarsest has self-attention, by which distant parts of an object find each other."""

    def __init__(self, channels: int, layers: int, norm: Norm) -> None:
        super().__init__()
        wide = 2 * channels
        self.place = Conv(4, channels, 1, init=normal(0.5))
        self.down = nn.ModuleList(Conv(channels, outputs, 3, 2, norm=norm) for outputs in (channels, wide))
        self.middle = nn.ModuleList(Conv(wide, wide, 3, norm=norm) for _ in range(layers))
        self.attention = Conv(wide, 3 * wide, 1, init=normal(0.8 * wide**-0.5))
        self.narrow = Conv(wide, channels, 1)
        self.up = nn.ModuleList(Conv(channels, channels, 3, norm=norm) for _ in self.down)
        self.logits = Conv(channels, 4, 1, init=normal(0.01))

    def forward(self, crops: Tensor, places: Tensor) -> Tensor:
        """Turn [R, C, S, S] crops into float32 [R, 4, S, S]: C and the logit of A / 2, for each of the two objects.

        `places` [R, 2, S, S] are each cell's x and y, which run from -1 to 1 across the box.
        """
        places = torch.cat([places, places * places], 1).contiguous(memory_format=torch.channels_last)
        levels = [(crops + self.place(places)).relu_()]
        for conv in self.down:
            levels.append(conv(levels[-1]).relu_())
        hidden = levels.pop()
        for number, conv in enumerate(self.middle):
            hidden = hidden + conv(hidden).relu_()
            hidden = hidden if number else hidden + self._attended(hidden)
        hidden = self.narrow(hidden)
        for conv in self.up:
            hidden = conv(levels.pop() + _doubled(hidden)).relu_()
        return _GAIN * self.logits(hidden).float()

    def _attended(self, hidden: Tensor) -> Tensor:
        queries, keys, values = self.attention(hidden).flatten(2).chunk(3, 1)
        return (values @ (keys.mT @ queries * self.attention.in_channels**-0.5).softmax(1)).view_as(hidden)


class DynamicMaskHead(nn.Module):
    """Has the interface of `MaskHead`. The boxes of its detections are frames."""

    boxes_for_a_slot = 2

    def __init__(self, config: ModelConfig, categories: Categories) -> None:
        super().__init__()
        self.config, self.categories, self.grid = config, categories, config.mask_head.grid
        channels, norm = config.mask_head.channels, config.head_norm
        detail = max(4, channels // 2)
        self.stem = Conv(4 * config.image_channels, detail, 3, norm=norm)
        self.context = Conv(config.fpn.channels, detail, 1)
        self.mix = Conv(detail, detail, 3, norm=norm)
        self.fine = Conv(detail, EMBEDDING_CHANNELS + 4, 1, init=normal(0.2 * detail**-0.5))
        self.colors = nn.Linear(config.image_channels, config.image_channels, bias=False)
        nn.init.eye_(self.colors.weight).data.mul_(_COLOR_GAIN)
        self.lateral = Conv(config.fpn.channels, channels, 1)
        self.coarsen = Conv(detail, channels, 1)
        self.regions = RegionNet(channels, config.mask_head.layers, norm)

    def outputs(self) -> list[nn.Module]:
        return [self.fine, self.colors, self.regions.place, self.regions.logits]

    def fine_maps(self, pyramid: Pyramid, images: Tensor) -> FineMaps:
        """Compute what all objects share, from P2 and the normalised [B, C, H, W] images."""
        finest, images = pyramid.levels[0], images.contiguous()
        detail = self.stem(F.pixel_unshuffle(images, 2).contiguous(memory_format=torch.channels_last))
        detail = self.mix((detail + _doubled(self.context(finest))).relu_()).relu_()
        embedding, is_thing = (_GAIN * self.fine(detail).float()).contiguous().split([EMBEDDING_CHANNELS, 4], 1)
        regions = self.lateral(finest) + self.coarsen(F.avg_pool2d(detail, 2))
        return FineMaps(regions, embedding, F.pixel_shuffle(is_thing, 2), images)

    def forward(self, maps: FineMaps, image: int | None, boxes: Tensor, frames: Tensor) -> Tensor:
        """Run the U-Net on [R, 4] boxes in their frames. They are of one `image`, or for None equally many of each."""
        side, count = max(16, self.grid // 4), maps.regions.shape[0]
        if image is None:
            index = beside(boxes, np.arange(count).repeat(len(boxes) // count))
        else:
            index = torch.full_like(boxes[:, 0], image, dtype=torch.long)
        crops = roi_align(maps.regions, frames, index, side, LEVEL_STRIDES[0])
        middle, half = centres(boxes).repeat(1, 2), sides(boxes).repeat(1, 2) / 2 + 1
        return self.regions(crops, _points((frames - middle) / half, side).permute(0, 3, 1, 2))

    def formula(
        self, maps: FineMaps, image: int | None, frames: Tensor, coarse: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Read the fine maps in the [R, 4] frames of `forward`, for N objects in each, with `coarse` [R, 2N, S, S].

        Returns `first` [R, N, G x G], and a function from the points' weights in e to the masks, both of that shape.
        """
        grid, (height, width) = self.grid, maps.is_thing.shape[2:]
        corners = torch.stack([frames[:, ::2] / width, frames[:, 1::2] / height], 2).flatten(1)
        images = slice(None) if image is None else slice(image, image + 1)
        read = [values[images] for values in (maps.is_thing, maps.embedding, maps.images)]
        is_thing, learnt, colors = read_frames(read, corners, grid)

        def enlarged(values: Tensor) -> Tensor:
            return F.interpolate(values.contiguous(), (grid, grid), mode="bilinear").flatten(2)

        # Exported, `logsigmoid` would underflow to minus infinity.
        first = enlarged(coarse[:, ::2]) - F.softplus(-is_thing)
        trust = enlarged(2 * coarse[:, 1::2].sigmoid())
        embedding = torch.cat([learnt, self.colors.weight @ colors], 1)
        base, slope = first - trust * (embedding * embedding).sum(1, keepdim=True), 2 * trust

        def masks(weights: Tensor) -> Tensor:
            own = ((weights / (weights.sum(2, keepdim=True) + 1e-3)) @ embedding.mT).float()
            return base + slope * (own @ embedding - (own * own).sum(2, keepdim=True) / 2)

        return first, masks

    def detector(
        self, pyramid: Pyramid, images: Callable[[], Tensor], sizes: Tensor
    ) -> Callable[[BoxSlots, bool], Detections]:
        return partial(self._detect, self.fine_maps(pyramid, images()), sizes, {})

    def losses(
        self, pyramid: Pyramid, images: Callable[[], Tensor], rois: Rois, targets: Targets
    ) -> tuple[Losses, Drawn]:
        """Learn T, and the masks of labelled objects in their jittered boxes. The panoptic loss uses the same masks.

        Every image has R slots for its objects. Those that it leaves empty count for nothing.
        """
        maps, order = self.fine_maps(pyramid, images()), shuffled_objects(targets)[:, : self.config.mask_head.max_rois]
        objects = targets.on_device(order)
        labelled = boxes_at(targets.boxes, objects)
        boxes = _jittered(labelled, targets)
        frames = clip(frames_of(boxes.flatten(0, 1)).view_as(boxes), targets.on_device(targets.sizes[:, None]))
        has_rival = (iou(labelled, targets.boxes) > RIVAL_IOU).sum(2) > 1
        masks, losses = self._learn_masks(maps, targets, objects, has_rival, boxes.flatten(0, 1), frames.flatten(0, 1))

        filled = np.arange(order.shape[1]) < np.array(targets.counts)[:, None]
        shares = (filled / filled.sum(1, keepdims=True).clip(min=1)).reshape(-1, 1)
        loss = (losses * targets.on_device(shares * [1, TAUGHT_WEIGHT], np.float32)).sum()
        chosen = Instances.of(targets, order, frames, self.config, inclusive=False)
        (pairs,) = chosen.footprints.areas.sum()[None].tolist()  # the micro-batch's only wait for the device
        drawn = Drawn(chosen, masks.index_select(0, chosen.slots), pairs)
        return Losses({"mask_loss": loss + self._thing_loss(maps.is_thing, targets)}), drawn

    def _learn_masks(
        self, maps: FineMaps, targets: Targets, objects: Tensor, has_rival: Tensor, boxes: Tensor, frames: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the [B x R, G, G] masks of [B, R] objects, and [B x R, 2] losses: theirs, and with the true e."""
        x, y = bin_centres(frames, self.grid)
        wanted = targets.holds(objects, *(each.unflatten(0, objects.shape) for each in (x, y))).flatten(0, 1).float()

        # An object with no rival teaches either output, so that both draw it.
        middle = centres(boxes)[:, :, None]
        fall = (wanted * (x - middle[:, :1]) * (y - middle[:, 1:])).sum((1, 2)).view_as(objects)
        falls = fall.where(has_rival, normal_noise(objects.shape[1], targets, "outputs")) > 0
        falling, rising = self(maps, None, boxes, frames).chunk(2, 1)
        first, formula = self.formula(maps, None, frames, falling.where(falls.view(-1, 1, 1, 1), rising))

        # With e from the true mask, the embedding is of use, and so is learnt, before the masks are any good.
        with torch.no_grad():
            weights = torch.cat([_sureness(_settled(first, formula, _MEAN_SHIFTS - 1)), wanted.view_as(first)], 1)
        both = formula(weights).unflatten(2, wanted.shape[1:])
        return both[:, 0], _mask_losses(both, wanted[:, None].expand_as(both), self.grid**2)

    def _thing_loss(self, logits: Tensor, targets: Targets) -> Tensor:
        """Compare T [B, 1, H, W] with the labels."""
        labels, pixels = targets.labels, targets.on_device(targets.sizes.prod(1), np.float32)
        wanted = ((labels >= self.categories.num_stuff) & (labels < len(self.categories))).float()
        logits = logits.squeeze(1)[:, : labels.shape[1], : labels.shape[2]]
        return _mask_losses(logits, wanted, pixels, counted=(labels != VOID).float()).sum()

    def _draw(self, maps: FineMaps, image: int, boxes: Tensor, frames: Tensor, known: _Known) -> Tensor:
        """Return two masks [R, 2, G x G] for each box. A CPU takes those that an earlier call drew from `known`."""

        def draw(boxes: Tensor, frames: Tensor) -> Tensor:
            return _settled(*self.formula(maps, image, frames, self(maps, image, boxes, frames)))

        if not (image in known and reads_for_free(boxes)):
            known[image] = boxes, draw(boxes, frames)
            return known[image][1]
        is_known, rows = (boxes[:, None] == known[image][0]).all(2).max(1)
        masks = known[image][1][rows]
        if not is_known.all():
            masks[~is_known] = draw(boxes[~is_known], frames[~is_known])
        return masks

    def _detect(self, maps: FineMaps, sizes: Tensor, known: _Known, found: BoxSlots, per_class: bool) -> Detections:
        """Draw two masks for each box, lower the scores of doubtful ones, and fill the slots with the distinct ones."""
        slots, images = int(found.boxes.shape[1]), []
        for image, count in enumerate(slots_to_compute(found.counts.clamp(min=1), slots)):
            boxes, scores, things = (column[image, :count] for column in found[:3])
            frames = clip(frames_of(boxes), sizes[image])
            masks = self._draw(maps, image, boxes, frames, known).reshape(-1, self.grid, self.grid)
            frames, scores, things = (torch.stack([each, each], 1).flatten(0, 1) for each in (frames, scores, things))
            drawn = Detections(frames, scores * expected_iou(masks), things + self.categories.num_stuff, masks)
            is_kept = (drawn.scores > 0) & ~is_duplicate(drawn, per_class)
            scores, order = F.pad(drawn.scores.where(is_kept, 0), (0, slots)).topk(slots)
            images.append(replace(drawn[order * (scores > 0)], scores=scores).columns)
        return Detections(*map(torch.stack, zip(*images, strict=True)), has_margins=True)


@wrap_torch_function(lambda maps, frames, grid: (frames,))  # so that the export can put its own operator here
def read_frames(maps: list[Tensor], frames: Tensor, grid: int) -> list[Tensor]:
    """Read each [B, C, h, w] map bilinearly at G x G points of [R, 4] frames, giving [R, C, G x G].

    The frames are in fractions of the maps' width and height, and equally many are of each image.
    """
    points = _points(2 * frames - 1, grid).view(len(maps[0]), -1, grid, 2)
    taken = (F.grid_sample(values, points, padding_mode="border", align_corners=False) for values in maps)
    return [each.reshape(*each.shape[:2], -1, grid * grid).transpose(1, 2).flatten(0, 1) for each in taken]


def frames_of(boxes: Tensor) -> Tensor:
    """Grow [R, 4] boxes so that they hold the whole object even if they are slightly wrong."""
    margin = MARGIN * _reach(boxes) + LEAST_MARGIN
    return torch.cat([boxes[:, :2] - margin, boxes[:, 2:] + margin], 1)


def _jittered(boxes: Tensor, targets: Targets) -> Tensor:
    """Move the edges of [B, R, 4] labelled boxes at random, by about as much as those of detected ones are off."""
    noise = normal_noise(5 * boxes.shape[1], targets, "edges").view(len(boxes), -1, 5)
    moved = boxes + JITTER * noise[..., 4:].sigmoid() * noise[..., :4] * _reach(boxes).repeat(1, 1, 2)
    return torch.cat([moved[..., :2].minimum(moved[..., 2:]), moved[..., :2].maximum(moved[..., 2:])], 2)


def _reach(boxes: Tensor) -> Tensor:
    """Return [..., 2]: what a box's errors along x and y grow with. A flat box errs by more than its height."""
    lengths = sides(boxes)
    return 0.7 * lengths + 0.3 * lengths.amax(-1, keepdim=True)


def _settled(masks: Tensor, formula: Callable[[Tensor], Tensor], shifts: int = _MEAN_SHIFTS) -> Tensor:
    """Shift e to the mean over the masks' surest points, a few times over."""
    for _ in range(shifts):
        masks = formula(_sureness(masks))
    return masks


def _sureness(masks: Tensor) -> Tensor:
    return masks.detach().sigmoid().square()


def _points(boxes: Tensor, bins: int) -> Tensor:
    """Return [R, bins, bins, 2]: the x and y of an even grid over each box."""
    x, y = bin_centres(boxes, bins)
    return torch.stack([x.expand(-1, bins, -1), y.expand(-1, -1, bins)], 3)


def _doubled(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2.0, mode="bilinear")


def _mask_losses(logits: Tensor, wanted: Tensor, pixels: Tensor | int, counted: Tensor | None = None) -> Tensor:
    """Add each of [..., h, w] masks' Dice loss to twice its cross-entropy over `pixels`. Only Dice minds a thin one."""
    found = logits.sigmoid() if counted is None else logits.sigmoid() * counted
    dice = (2 * (found * wanted).sum((-2, -1)) + 1) / ((found + wanted).sum((-2, -1)) + 1)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, wanted, counted, reduction="none").sum((-2, -1))
    return cross_entropy * (2 / pixels) - dice + 1
