"""The former name of `opening`."""

from upsnet.data.images import UnreadableImage
from upsnet.data.labels import Labelled
from upsnet.data.opening import open_training, open_validation
from upsnet.data.split import ImageInfo, Split

__all__ = ["ImageInfo", "Labelled", "Split", "UnreadableImage", "open_training", "open_validation"]
