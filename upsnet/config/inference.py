"""Settings of inference and evaluation."""

from typing import Annotated

from upsnet.config.section import Count, Fraction, Natural, OneOrMany, Section


class TestConfig(Section):
    __test__ = False  # for pytest

    size: Count = 800
    """Shorter side that images are resized to, in pixels. Accepts `auto`: the middle of `data.sizes`."""
    max_size: Count = 1333
    """Cap on the longer side, in pixels. Setting `test.size` alone scales it along."""
    score_threshold: Fraction = 0.6
    """Instances that score above this enter the panoptic head."""
    max_instances: Count = 100
    """Most instances in one image. Accepts `auto`."""
    nms_threshold: Fraction = 0.5
    """IoU above which the weaker of two detections is dropped."""
    overlap_limit: Fraction = 0.3
    """An instance is dropped when better masks of its class cover more than this fraction of its own."""
    stuff_area_limit: Natural = 4096
    """A stuff class with fewer pixels than this, at the original image size, becomes void."""
    ap_score_threshold: Fraction = 0.05
    """Detections that score above this count for box and mask AP."""
    extra_sizes: Annotated[tuple[Count, ...], OneOrMany] = ()
    """Test-time augmentation: more shorter sides to average the semantic logits over."""
    flip: bool = False
    """Test-time augmentation: average the semantic logits over mirrored images too."""
