"""The model's operators. Each has a native kernel where ours is faster than torch's, and a torch path elsewhere."""

from upsnet.operators import panoptic_argmax
from upsnet.operators.cross_entropy import upsampled_cross_entropy
from upsnet.operators.deform_conv import deform_conv2d
from upsnet.operators.proposals import Proposals, pyramid_proposal
from upsnet.operators.roi_pooling import pyramid_roi_align, roi_align

__all__ = [
    "Proposals",
    "deform_conv2d",
    "panoptic_argmax",
    "pyramid_proposal",
    "pyramid_roi_align",
    "roi_align",
    "upsampled_cross_entropy",
]
