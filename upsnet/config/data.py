"""Where the data is, and how training images are augmented."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from upsnet.config.section import Count, Fraction, Natural, OneOrMany, Section

Names = Annotated[tuple[str, ...], OneOrMany]


def _as_folders(value: Any) -> Any:
    """Make one path of a list of one. A folder's name may have been read as a number."""
    if not isinstance(value, list | tuple):
        return value
    if not value or not all(isinstance(item, str | Path | int) for item in value):
        raise ValueError("Input should be a folder, or a list of folders")
    folders = tuple(dict.fromkeys(Path(str(item)) for item in value))
    return folders if len(folders) > 1 else folders[0]


class DataConfig(Section):
    root: Annotated[Path | tuple[Path, ...] | None, BeforeValidator(_as_folders)] = None
    """The data set's folder, or a list of folders to join. The format and the splits of each are recognised."""
    format: str | None = None
    """The label format to read `data.root` in, such as `coco` or `yolo`. Unless set, it is recognised."""
    train_split: str | None = None
    """The name of the training split, or several joined by `+`. Unless set, it is recognised by its name."""
    val_split: str | None = None
    """The name of the split to evaluate on; `holdout` takes it out of the training split. Unless set, it is recognised
    by its name, or else held out."""
    holdout: Annotated[Fraction, Field(lt=1)] = 0.1
    """Fraction of the training images to validate on where there is no validation split. A hash of their names chooses
    them. With 0, none are held out."""
    train_labels: Path | None = None
    """The file or folder of the training labels, in place of the one found under `data.root`."""
    train_images: Path | None = None
    """The folder of the training images, in place of the one found under `data.root`."""
    val_labels: Path | None = None
    """The file or folder of the validation labels, in place of the one found under `data.root`."""
    val_images: Path | None = None
    """The folder of the validation images, in place of the one found under `data.root`."""
    label_values: Literal["objects", "classes"] | None = None
    """What each value in a label image stands for: one object, or one class. Unless set, it is judged from the images,
    and the log says how."""
    label_frame: Literal["upright", "stored"] | None = None
    """Whether labels were drawn on photos turned `upright` by their EXIF tag, or on the pixels as `stored`. Unless set,
    the sizes that the labels state decide, or else it is `upright`."""
    class_names: Names | None = None
    """Names of the classes 0, 1, 2 and so on, where the labels give only numbers, as class maps do. For label images of
    objects, the one name of their class."""
    rename: dict[str, Annotated[str, Field(min_length=1)]] = Field(default={})
    """New names of classes, as `{old: new}`. Classes that get the same name are merged."""
    drop: Names = ()
    """Names of classes to leave out, as if they had never been labelled."""
    ignore: Names = ()
    """Names of classes whose pixels are neither learnt nor scored."""
    stuff: Names | None = None
    """Names of the stuff classes, which are regions like road; all others are things, which are counted like cars.
    Unless set, the labels decide."""
    background: bool | None = None
    """Make unlabelled pixels a stuff class called `background`, which is learnt and scored. Unless set, this is done if
    there is no other stuff class."""
    crowds_as_objects: bool | None = None
    """Read segments marked `iscrowd` as ordinary ones. Unless set, this is done if most things in the training or the
    validation split are so marked, as CVAT marks every brushed mask."""
    skip_empty_images: bool | None = None
    """Leave out images that have no labels, as is right if they are not labelled yet. Unless set, they are kept as
    examples of nothing, with a warning if they are many."""
    max_unreadable: Fraction = 0.05
    """Fraction of a split's images (rounded up) that may be left out as unreadable: at the start, and again mid-run."""
    sizes: Annotated[tuple[Count, ...], OneOrMany, Field(min_length=1)] = (800,)
    """Shorter sides to train at, in pixels; each image draws one. Accepts `auto`, which goes by the objects' size."""
    max_size: Count = 1333
    """Cap on the longer side in training, in pixels."""
    crop: tuple[Count, Count] | None = None
    """Height and width of a random crop after resizing."""
    flip: bool = True
    """Mirror half of the training images."""
    repeat_threshold: Fraction = 0
    """Repeat-factor sampling: images with a class that occurs in less than this fraction of them are drawn more
    often. With 0, all are drawn equally often."""
    workers: Natural = 4
    """Loader processes per rank; 0 loads in the rank itself."""
