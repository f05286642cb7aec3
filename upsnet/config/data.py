"""Where the data is, and how training images are augmented."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from upsnet.config.section import Count, Natural, OneOrMany, Section, Share


class DataConfig(Section):
    root: Path | None = None
    """The data set's folder. Its layout is recognised."""
    train_split: str | None = None
    """The training split, or several joined by `+`. Unless set, it is recognised by name."""
    val_split: str | None = None
    """The split to evaluate on; `holdout` takes it out of the training split. Unless set, it is recognised by name,
    or else held out."""
    holdout: Annotated[Share, Field(lt=1)] = 0.1
    """Share of the training images that is held out, chosen by a hash of their names. With 0, none is."""
    train_labels: Path | None = None
    """A COCO JSON file to train on, in place of the one found under `data.root`."""
    train_images: Path | None = None
    """The folder of the training images, in place of the one found."""
    val_labels: Path | None = None
    """A COCO JSON file to evaluate on, in place of the one found under `data.root`."""
    val_images: Path | None = None
    """The folder of the validation images, in place of the one found."""
    stuff: Annotated[tuple[str, ...], OneOrMany] | None = None
    """Names of the stuff classes; all others are things. Unless set, `isthing` in the labels decides."""
    background: bool | None = None
    """Make unlabelled pixels a stuff class, `background`, and not void. Unless set, they are if there is no stuff."""
    crowds_as_objects: bool | None = None
    """Read segments marked `iscrowd` as single objects. Unless set, they are if most things are so marked."""
    max_unreadable: Share = 0.05
    """Share of a split's images (rounded up) that may be left out as unreadable: at the start, and again mid-run."""
    sizes: Annotated[tuple[Count, ...], OneOrMany, Field(min_length=1)] = (800,)
    """Shorter sides to train at, in pixels; each image draws one. Accepts `auto`, which goes by the objects' size."""
    max_size: Count = 1333
    """Cap on the longer side in training, in pixels."""
    crop: tuple[Count, Count] | None = None
    """Height and width of a random crop after resizing."""
    flip: bool = True
    """Mirror half of the training images."""
    repeat_threshold: Share = 0
    """Repeat-factor sampling: images with a class that occurs in less than this share of them are drawn more often."""
    workers: Natural = 4
    """Loader processes per rank; 0 loads in the rank itself."""
