"""Where the data is, and how training images are augmented."""

from pathlib import Path
from typing import Annotated, Any, Literal

import webencodings
from pydantic import AfterValidator, BeforeValidator, Field

from upsnet.config.section import Count, Fraction, Natural, OneOrMany, Positive, Section, Weight

Names = Annotated[tuple[str, ...], OneOrMany]


def _as_folders(value: Any) -> Any:
    """Make one path of a list of one. A folder's name may have been read as a number."""
    if not isinstance(value, list | tuple):
        return value
    if not value or not all(isinstance(item, str | Path | int) for item in value):
        raise ValueError("Input should be a folder, or a list of folders")
    folders = tuple(dict.fromkeys(Path(str(item)) for item in value))
    return folders if len(folders) > 1 else folders[0]


def _ordered(factors: tuple[float, float]) -> tuple[float, float]:
    if not 0.01 <= factors[0] <= factors[1] <= 100:
        raise ValueError("Input should be the lowest and then the highest factor, both from 0.01 to 100")
    return factors


def _known_encoding(name: str) -> str:
    if webencodings.lookup(name) is None:
        raise ValueError("Input should be an encoding, such as utf-8, cp1252, cp1251, gbk, big5, shift_jis or euc-kr")
    return name


TextEncoding = Annotated[str, AfterValidator(_known_encoding)]
Factors = Annotated[tuple[Positive, Positive], AfterValidator(_ordered)]


class DataConfig(Section):
    # With `Path` first, older pydantic stores a list of folders as one text.
    root: Annotated[tuple[Path, ...] | Path | None, BeforeValidator(_as_folders)] = None
    """The data set's folder, or its description from `upsnet check-data --describe`, or a list of these to join."""
    encoding: TextEncoding | None = None
    """The encoding of label files and lists that are not Unicode, such as `cp1252` or `gbk`. Unless set, UTF-8."""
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
    copies: Literal["together", "unscored", "scored"] = "together"
    """What becomes of copies, flips and turns of one image, and of neighbouring video frames. `together` keeps them on
    one side of a holdout, and leaves those of training images out of validation. `unscored` does only the latter.
    `scored` does not look for them, as a benchmark's official score needs."""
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
    connected_parts: Names = ()
    """Names of classes in whose labels each connected part is one object, as where all wheels were drawn as one."""
    stuff: Names | None = None
    """Names of the stuff classes, which are regions like road; all others are things, which are counted like cars.
    Unless set, the labels decide."""
    background: bool | None = None
    """Make unlabelled pixels a stuff class called `background`, which is learnt and scored. Unless set, this is done if
    there is no other stuff class."""
    crowds_as_objects: bool | None = None
    """Read segments marked `iscrowd` as ordinary ones. Unless set, this is done if most things in the training or the
    validation split are so marked, as CVAT marks every brushed mask."""
    masks_from_boxes: Annotated[str, Field(min_length=1)] | None = "facebook/sam2.1-hiera-tiny"
    """The SAM 2 model that makes masks to train on for objects that have only a box: a Hugging Face name or a folder.
    With null, such objects are ignored, and labelme's rectangles are always filled."""
    skip_empty_images: bool | None = None
    """Leave out images that have no labels, as is right if they are not labelled yet. Unless set, they are kept as
    examples of nothing, but if they are many and the format cannot tell which they are, upsnet asks."""
    partial: bool = False
    """Not every object is labelled. Training then finds the others, and does not learn them as background. Scores do
    not count them as false."""
    unlabelled: Path | None = None
    """A folder of images for `train.teacher` to label. Validation images and their copies are left out of it."""
    ask: bool = True
    """Stop where the labels would teach or score something wrong on one of two readings, as when an export lacks a
    class that another has. With false, each such doubt is a warning."""
    max_unreadable: Fraction = 0.05
    """Fraction of a split's images (rounded up) that may be left out as unreadable: at the start, and again mid-run."""
    sizes: Annotated[tuple[Count, ...], OneOrMany, Field(min_length=1)] = (800,)
    """Shorter sides to train at, in pixels, unless `data.scale` is set; each image draws one. Accepts `auto`, which
    goes by the objects' size."""
    max_size: Count = 1333
    """Cap on the longer side under `data.sizes`, in pixels. Accepts `auto`, which leaves room for long images."""
    scale: Annotated[Positive, Field(le=32)] | None = None
    """Resize every training image by this factor in place of `data.sizes`; 1 keeps its own scale. Setting
    `data.sizes` alone unsets it. Accepts `auto`, which sets a factor where objects keep their size in pixels whatever
    the image's size, as in aerial photos and micrographs."""
    scale_jitter: Annotated[Positive, Field(ge=1, le=8)] = 1
    """Enlarge or shrink each training image further, by a random factor of up to this. With 1, none is."""
    object_size: Annotated[Positive, Field(le=1024)] = 24
    """The side in pixels that `data.sizes=auto` and `data.scale=auto` aim at for the median object."""
    crop: tuple[Count, Count] | None = None
    """Height and width of the random crop that is trained on, in pixels after resizing. Accepts `auto`: a square of
    `data.max_crop`, or down to half of that side where objects are tiny and far apart."""
    max_crop: Annotated[Count, Field(ge=64, le=8192)] = 320
    """The largest side that `data.crop=auto` chooses, in pixels. `data.sizes=auto` chooses 1 to 3.2 times this."""
    object_crops: Fraction = 0
    """Fraction of the crops that are placed to hold a chosen object, of a rare class more often than of a common one.
    The others lie anywhere. Accepts `auto`, which goes by how many crops would be empty."""
    min_visible: Fraction = 0
    """Training ignores an object of which a crop leaves less than this fraction. With 0, every sliver is learnt."""
    crops_per_image: Annotated[Count, Field(le=1024)] = 1
    """Samples to take from an image each time it is decoded, mixed with those of up to seven other images. Accepts
    `auto`, which takes more from large images, so that decoding does not hold training up."""
    flip: bool = True
    """Mirror half of the training images left to right. Accepts `auto`, which does so unless one class is the mirror
    image of another, like left and right doors."""
    vertical_flip: bool = False
    """Mirror half of the training images top to bottom. Accepts `auto`, which does so if `data.flip` is on and the
    images have no top and bottom, like micrographs and aerial photos."""
    quarter_turns: bool = False
    """Turn each training image by 0, 90, 180 or 270 degrees at random. Accepts `auto`, which does so if the images have
    no top and bottom, like micrographs and aerial photos."""
    rotation: Annotated[Weight, Field(le=180)] = 0
    """Rotate half of the training images by a random angle of up to this many degrees either way. Corners beyond the
    image are ignored. Accepts `auto`: 45 if the images have no top and bottom, and else 0."""
    brightness: Factors = (1, 1)
    """The lowest and highest factor by which half of the training images are darkened or brightened, like
    `[0.25, 1.5]`."""
    contrast: Factors = (1, 1)
    """The lowest and highest factor by which the contrast of half of the training images changes, like `[0.7, 1.4]`."""
    color: Fraction = 0
    """Change the saturation of half of the training images by up to this fraction, and each channel's brightness by up
    to half of it. Grey images stay grey."""
    blur: Annotated[Weight, Field(le=16)] = 0
    """Blur a quarter of the training images with a Gaussian, whose standard deviation is up to this many pixels."""
    noise: Fraction = 0
    """Add Gaussian noise to a quarter of the training images. Its standard deviation is up to this fraction of that of
    the image's own pixels."""
    repeat_threshold: Fraction = 0
    """Repeat-factor sampling: images with a class that occurs in less than this fraction of them are drawn more
    often. With 0, all are drawn equally often."""
    workers: Natural = 4
    """Loader processes per rank; 0 loads in the rank itself. Accepts `auto`: 0 on a CPU, and 2 to 4 on a GPU."""
    cache_megabytes: Natural = 0
    """Memory for decoded training images in each process that loads them, in MiB. It changes no sample. The images that
    `data.crops_per_image` is still taking samples from are kept in any case."""
