"""PQ at other score thresholds. The network runs once, and only the panoptic head runs again for each."""

from collections.abc import Iterable, Iterator

from upsnet.config import TestConfig
from upsnet.data.labels import Labelled
from upsnet.evaluation.panoptic_quality import Matching, match_segments
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.io.channels import to_rgb
from upsnet.structures.arrays import Size, to_numpy
from upsnet.structures.categories import Categories
from upsnet.structures.outputs import ModelOutput, Segmentation

THRESHOLDS = (0.2, 0.35, 0.5, 0.65, 0.8)
MOST_IMAGES = 100  # they are tried on a subset, so that a large split takes hardly longer


def own_threshold(test: TestConfig) -> float | None:
    """What stands for these settings among the thresholds of a report: None if they have one for each class."""
    return None if test.class_thresholds else test.score_threshold


def fuse_at_thresholds(
    predictor: Predictor, heads: ModelOutput, size: Size, thresholds: Iterable[float], test: TestConfig
) -> Iterator[Segmentation]:
    """An image's segments at each of some ordered thresholds that hold for all classes. `heads` reaches the lowest.

    Where no score lies between two thresholds, the same object comes again.
    """
    scores, last_count = to_numpy(heads.instances.scores), None
    for threshold in thresholds:
        if (count := int((scores > threshold).sum())) != last_count:
            settings = test.model_copy(update={"score_threshold": threshold, "class_thresholds": {}})
            found, last_count = predictor.fuse(heads, size, settings), count
        yield found


def match_each(
    segmentations: Iterable[Segmentation], truth: Labelled, categories: Categories
) -> Iterator[tuple[Segmentation, Matching]]:
    """Each of an image's segmentations, and how it pairs up with the labels."""
    image, last = to_rgb(truth.image), None
    for found in segmentations:
        if found is not last:
            matching, last = match_segments(truth, as_prediction(image, found, categories)), found
        yield found, matching
