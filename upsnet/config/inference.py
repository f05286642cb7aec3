"""Settings of prediction and evaluation, and of the tuning of their thresholds."""

import difflib
from typing import Annotated, Literal, Self

from pydantic import Field

from upsnet.config.section import Count, Fraction, Natural, OneOrMany, Positive, Section
from upsnet.errors import InputError
from upsnet.structures.categories import Categories

TUNABLE = ("score_threshold", "stuff_area_limit")  # each is a key of both `tune` and `test`


class TestConfig(Section):
    __test__ = False  # for pytest

    size: Count = 800
    """Shorter side that images are resized to, in pixels, unless `test.scale` is set. Accepts `auto`: the middle of
    `data.sizes`."""
    max_size: Count = 1333
    """Cap on the longer side under `test.size`, in pixels. Setting `test.size` alone scales it along."""
    scale: Annotated[Positive, Field(le=32)] | Literal["trained"] | None = None
    """Resize every image by this factor in place of `test.size`, and tile large ones. `trained` means
    `test.trained_scale`. Setting `test.size` alone unsets it. Accepts `auto`."""
    trained_scale: Positive | None = None
    """The factor by which a typical training image was resized. It is `auto` unless set, so training records it."""
    find_scale: bool | Literal["last_resort"] = True
    """For an image far larger than the training images, try a few parts of it at finer scales, and work in tiles at
    the one where the model is most confident. `last_resort` needs a still larger image and clearer evidence. It has no
    effect under `test.scale`."""
    tile: Annotated[Count, Field(ge=32)] | None = None
    """Side of the tiles that a larger image is cut into, in pixels after resizing. Unless set, only `test.scale` leads
    to tiles. Accepts `auto`.

    Under `test.scale`, their side then follows `test.size`.
    """
    tile_overlap: Annotated[Fraction, Field(ge=0.05, le=0.5)] = 0.25
    """Fraction of a tile's side that it shares with the next tile, at least."""
    smooth_outlines: bool = True
    """Run the panoptic head at the original image size, instead of resizing its id map as the paper does. Tiles always
    do."""
    score_threshold: Fraction = 0.6
    """Instances that score above this enter the panoptic head. Setting it alone empties `test.class_thresholds`."""
    class_thresholds: dict[str, Fraction] = Field(default={})
    """Score thresholds of single thing classes, as `{name: threshold}`. The others keep `test.score_threshold`."""
    max_instances: Count = 100
    """Most instances in one image or tile, unless `test.raise_caps` finds that it needs more. Accepts `auto`."""
    raise_caps: bool | Literal["last_resort"] = True
    """Run a crowded image again, in smaller tiles or with room for more objects. `last_resort` waits until a cap is
    reached. Setting `test.max_instances` or `model.rpn.test_proposals` to a number turns it off."""
    fixed_evaluation: bool = False
    """Leave `test.find_scale` and `test.raise_caps` to prediction, and score every image alike, as the paper does."""
    nms_threshold: Fraction = 0.5
    """IoU above which the weaker of two detected boxes is dropped. Accepts `auto`, which leaves more of the choice to a
    `dynamic` mask head where labelled objects have like boxes."""
    overlap_limit: Fraction = 0.3
    """An instance is dropped when better masks of its class cover more than this fraction of its own."""
    keep_overlaps: bool = False
    """Give each thing its whole mask, also where another covers it, in the outputs that can hold overlaps. Unless set
    it is `auto`, which does so if things overlap in the training labels."""
    stuff_area_limit: Natural = 4096
    """A stuff class with fewer pixels than this, at the original image size, becomes void. In tiles, it needs that many
    within the area of one tile."""
    ap_score_threshold: Fraction = 0.05
    """Detections that score above this count for box and mask AP."""
    extra_sizes: Annotated[tuple[Count, ...], OneOrMany] = ()
    """Test-time augmentation: more shorter sides to average the semantic logits over. Under `test.scale` and in tiles,
    each stands for its ratio to `test.size`."""
    flip: bool = False
    """Test-time augmentation: average the semantic logits over mirrored images too."""
    precision: Literal["float32", "mixed", "bfloat16", "float16"] = "float32"
    """Precision of convolutions and linear layers in prediction. 16 bits are faster where the hardware has them, and
    change a few pixels. `mixed` is float32, but a CPU takes DINOv2's matrix products in bfloat16 if it has
    AVX-512 BF16, and otherwise in int8 if it has AVX-512 VNNI."""
    tf32: bool = True
    """Use TF32 for float32 convolutions and matrix products in prediction. Only GPUs from Ampere on have it."""

    @property
    def resize_factor(self) -> float | None:
        """Return `scale` as a number, or None where images are resized to `size`."""
        if self.scale != "trained":
            return self.scale
        if self.trained_scale is None:
            raise InputError(
                "`test.scale` is `trained`, but this model does not record the scale of its training images. Give the "
                f"factor: {self.size} (`test.size`) divided by the shorter side of a typical training image. For "
                f"images of 1000 pixels that is `test.scale={self.size / 1000:g}`."
            )
        return self.trained_scale

    _room: int = 1

    @property
    def room(self) -> int:
        """The factor on `model.rpn.test_proposals`, which is above 1 only for an image that proved crowded."""
        return self._room

    def with_caps_raised(self, factor: int) -> Self:
        """Return these settings with `factor` times as many instances and proposals."""
        raised = self.model_copy(update={"max_instances": factor * self.max_instances})
        raised._room *= factor
        return raised

    @property
    def unfitted(self) -> Self:
        """The same settings, to be followed as they stand for every image."""
        return self.model_copy(update={"find_scale": False, "raise_caps": False})

    @property
    def lowest_threshold(self) -> float:
        """Return the lowest score threshold of any class."""
        return min([self.score_threshold, *self.class_thresholds.values()])

    def thresholds(self, categories: Categories) -> list[float]:
        """Return the score that an instance of each class must exceed; 1 for stuff."""
        things = [category.name for category in categories if category.isthing]
        for name in sorted(self.class_thresholds.keys() - set(things)):
            nearest = difflib.get_close_matches(name, things, n=1, cutoff=0)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out."
            raise InputError(f"`test.class_thresholds`: the model has no thing class {name!r}. {remedy}")
        own = [self.class_thresholds.get(name, self.score_threshold) for name in things]
        return [1.0] * categories.num_stuff + own


class TuneConfig(Section):
    score_threshold: bool = False
    """After training, tune the score thresholds for PQ on training images. Setting `test.score_threshold` alone turns
    this off.

    A class that `test.class_thresholds` names keeps its value.
    """
    stuff_area_limit: bool = False
    """After training, tune `test.stuff_area_limit` for PQ on training images. Setting that key alone turns this off."""
    images: Count = 48
    """Most training images to tune on. One of over 400x400 pixels counts as several.

    While they hold under 100 objects, up to twice as many are taken.
    """
    holdout: bool = False
    """Keep the images to tune on out of training, up to a tenth of all. This suits long runs, which overfit."""

    @property
    def is_on(self) -> bool:
        return self.score_threshold or self.stuff_area_limit
