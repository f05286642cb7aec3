"""PQ at other score thresholds. The network runs once, and only the panoptic head runs again for each."""

from upsnet.data.labels import Labelled
from upsnet.evaluation.panoptic_quality import Tally, tally
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.model import Raw
from upsnet.structures import Categories

THRESHOLDS = (0.2, 0.35, 0.5, 0.65, 0.8)  # each adds about a tenth to an image's time on a CPU
MOST_IMAGES = 100  # they are tried on a subset, so that a large split takes hardly longer


def tally_thresholds(
    predictor: Predictor, raw: Raw, truth: Labelled, categories: Categories, present: Tally
) -> dict[float, Tally]:
    """One image's tally at each threshold. `raw` reaches down to the lowest; `present` is at the predictor's own."""

    def instances_above(threshold: float) -> int:
        return int((raw.instances.scores > threshold).sum())

    own, size = predictor.test.score_threshold, (truth.ids.shape[0], truth.ids.shape[1])
    by_count = {instances_above(own): present}  # thresholds that keep the same instances give the same result
    for threshold in THRESHOLDS:
        if (count := instances_above(threshold)) not in by_count:
            test = predictor.test.model_copy(update={"score_threshold": threshold})
            by_count[count] = tally(truth, as_prediction(truth.image, predictor.fuse(raw, size, test), categories))
    return {threshold: by_count[instances_above(threshold)] for threshold in (*THRESHOLDS, own)}
