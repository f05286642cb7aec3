"""PQ at other score thresholds. The network runs once, and only the panoptic head runs again for each."""

from collections.abc import Iterable, Iterator

from upsnet.categories import Categories
from upsnet.config import TestConfig
from upsnet.data.channels import to_rgb
from upsnet.data.labels import Labelled
from upsnet.evaluation.panoptic_quality import Matching, Tally, match_segments
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.model import Raw, Segmentation

THRESHOLDS = (0.2, 0.35, 0.5, 0.65, 0.8)  # each adds about a tenth to an image's time on a CPU
MOST_IMAGES = 100  # they are tried on a subset, so that a large split takes hardly longer


def tally_thresholds(
    predictor: Predictor, raw: Raw, truth: Labelled, categories: Categories, present: Tally
) -> dict[float | None, Tally]:
    """One image's tally at each threshold, for the report. `raw` reaches down to the lowest.

    `present` is the tally under the predictor's own settings. Its key is None if they have thresholds per class.
    """
    own = None if predictor.test.class_thresholds else predictor.test.score_threshold
    others = [threshold for threshold in THRESHOLDS if threshold != own]
    results = match_at_thresholds(predictor, raw, truth, categories, others, predictor.test)
    return {own: present, **{each: matching.tally() for each, (_, matching) in zip(others, results, strict=True)}}


def match_at_thresholds(
    predictor: Predictor,
    raw: Raw,
    truth: Labelled,
    categories: Categories,
    thresholds: Iterable[float],
    test: TestConfig,
) -> Iterator[tuple[Segmentation, Matching]]:
    """An image's segments and how they pair up, at each of some ordered thresholds that hold for all classes."""
    image, size, last_count = to_rgb(truth.image), (truth.ids.shape[0], truth.ids.shape[1]), None
    for threshold in thresholds:
        if (count := int((raw.instances.scores > threshold).sum())) != last_count:  # else the result is the last one
            found = predictor.fuse(
                raw, size, test.model_copy(update={"score_threshold": threshold, "class_thresholds": {}})
            )
            matching, last_count = match_segments(truth, as_prediction(image, found, categories)), count
        yield found, matching
