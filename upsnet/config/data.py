"""Where the data is, and how training images are augmented."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from upsnet.config.section import Count, Natural, OneOrMany, Section


class DataConfig(Section):
    root: Path | None = None
    """The data set's folder. Its layout is recognised."""
    train_split: str | None = None
    """The training split, or several joined by `+`. Unless set, it is recognised by name."""
    val_split: str | None = None
    """The split to evaluate on. Unless set, it is recognised by name, or else held out of the training split."""
    stuff: Annotated[tuple[str, ...], OneOrMany] | None = None
    """Names of the stuff classes; all others are things. Unless set, `isthing` in the labels decides."""
    sizes: Annotated[tuple[Count, ...], OneOrMany, Field(min_length=1)] = (800,)
    """Shorter sides to train at, in pixels; each image draws one."""
    max_size: Count = 1333
    """Cap on the longer side in training, in pixels."""
    crop: tuple[Count, Count] | None = None
    """Height and width of a random crop after resizing."""
    flip: bool = True
    """Mirror half of the training images."""
    workers: Natural = 4
    """Loader processes per rank; 0 loads in the rank itself."""
