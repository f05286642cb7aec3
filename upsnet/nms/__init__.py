"""Non-maximum suppression, and the Cython bindings of all native kernels."""

from upsnet.nms.suppression import cpu_nms, gpu_nms, nms, padded_nms

__all__ = ["cpu_nms", "gpu_nms", "nms", "padded_nms"]
