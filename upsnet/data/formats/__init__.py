"""The readers of the label formats. Each reads what a `Source` describes, and guesses nothing about the folder.

These names are all that a format of your own needs; see docs/extending.md.
"""

from upsnet.data.annotations import ImageLabels
from upsnet.data.formats.table import register_format
from upsnet.data.listing import Listing
from upsnet.data.records import IGNORED, Crowd, Source

__all__ = ["IGNORED", "Crowd", "ImageLabels", "Listing", "Source", "register_format"]
