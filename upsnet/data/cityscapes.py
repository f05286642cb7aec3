"""The former name of `formats.cityscapes`."""

from upsnet.data.formats.cityscapes import CITYSCAPES

__all__ = ["CITYSCAPES"]
