"""UPSNet panoptic segmentation.

`upsnet.train` trains a model, `upsnet.evaluate` scores one, and `upsnet.load(path)(image)` segments an image.
"""

from typing import TYPE_CHECKING

from upsnet.lazy import lazy_names

if TYPE_CHECKING:
    from upsnet.api import evaluate
    from upsnet.inference.loading import load
    from upsnet.training.api import train

__version__ = "0.3.0"
__all__ = ["evaluate", "load", "train"]
_HOMES = {"evaluate": "api", "load": "inference.loading", "train": "training.api"}
__getattr__ = lazy_names(__name__, _HOMES | {"nms": "nms", "operators": "operators"})


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
