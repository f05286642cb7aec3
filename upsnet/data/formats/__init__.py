"""The label formats. Each is one module with `detect` and `read`, and one row in `table`.

These names are all that a format of your own needs; see docs/extending.md.
"""

from upsnet.data.formats.table import register_format
from upsnet.data.listing import ImageLabels, Listing
from upsnet.data.records import IGNORED, Crowd, Source

__all__ = ["IGNORED", "Crowd", "ImageLabels", "Listing", "Source", "register_format"]
