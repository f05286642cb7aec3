"""The network. It knows nothing of files, Horovod or logging."""

from upsnet.model.outputs import Detections, Segmentation
from upsnet.model.upsnet import UPSNet, View

__all__ = ["Detections", "Segmentation", "UPSNet", "View"]
