"""Scoring a weights file or a predictor on a split. The ranks share the images; rank 0 adds up and alone writes."""

import logging
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from upsnet.config import Config, load_config
from upsnet.config.loading import Overrides, command_line, find_experiment, given_keys, updated
from upsnet.config.root import settings
from upsnet.console import progress
from upsnet.data.labels import Labelled
from upsnet.data.learnt import without_learnt
from upsnet.data.opening import open_validation
from upsnet.data.records import UNREADABLE
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.evaluation.average_precision import detected_instances, labelled_instances, match
from upsnet.evaluation.metrics import Means, Scores, Totals, class_areas, mean_pq, semantic_overlap, summary
from upsnet.evaluation.panoptic_quality import PQStat, match_segments, pq_stat
from upsnet.evaluation.ranks import Later, Ranks, Skipped, evenly_spaced, map_images
from upsnet.evaluation.records import MODEL_FILE, SUBMISSION, Identity, Record, Weights, as_stored
from upsnet.evaluation.results import MAIN_FOLDER, ImageResult, choose_folder, open_results
from upsnet.evaluation.tuning import fuse_at_thresholds, match_each
from upsnet.evaluation.verdicts import judge
from upsnet.inference.backends import Device
from upsnet.inference.loading import build_predictor, configure, read_weights
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.inference.provenance import inference_settings
from upsnet.io.images import encode_ids
from upsnet.storage.ownership import is_run_folder
from upsnet.structures.outputs import Segmentation

log = logging.getLogger(__name__)

THRESHOLDS = (0.2, 0.35, 0.5, 0.65, 0.8)  # the report also shows PQ at these score thresholds
THRESHOLD_IMAGES = 100  # they are tried on a subset, so that a large split takes hardly longer
_MOST_QUEUED_PIXELS = 1 << 23  # a larger image is scored at once, as several in a queue would multiply the memory
_ID_MAPS_ONLY = (
    "An ONNX file gives only id maps, so AP, mIoU and other score thresholds are left out. For those, evaluate the "
    ".safetensors file."
)
_PARTIAL = (
    "Not every object is labelled (`data.partial`), so one that is found where there is no label does not count as "
    "false, and the scores may be too high. If these images are labelled in full, evaluate with `data.partial=false`."
)
# A model is scored as it predicts, unless the experiment sets these.
_MODELS_OWN = {"test.smooth_outlines", "test.find_scale", "test.raise_caps"}


class Evaluation:
    """A weights file that is ready to be scored: read for `device`, with its settings made and its data opened.

    The settings and the data are those of `experiment`, or else of the config that is stored with the weights.
    """

    def __init__(
        self, weights: Path, overrides: Overrides = (), experiment: str | None = None, device: Device = None
    ) -> None:
        self._weights, self._device = weights.expanduser(), device
        self._names_output = "output" in command_line(overrides).values
        self.stored = read_weights(self._weights, device)
        config = self.stored.config
        if experiment is not None:
            own = {key: settings(config)[key] for key in _MODELS_OWN - given_keys(experiment)}
            config, file = updated(load_config(experiment), own), find_experiment(experiment)
            # A run's own config.yaml names the place where it was trained, which it may have left.
            of_a_run = file.name == "config.yaml" and is_run_folder(file.parent)
            self._names_output |= config.output != Path("runs") / file.stem and not of_a_run
        self.config = configure(self.stored, config, overrides)
        data, trained = self.config.data, self.stored.config.data
        split = open_validation(data, self.stored.categories, trained)
        self.split = without_learnt(split, data, self.stored.learnt, trained)

    def place(self) -> tuple[Identity, Path]:
        """Return the identity of the results, and the folder for them."""
        weights, config, trained = self._weights, self.config, self.stored.config
        to_output = self._names_output or not os.access(weights.parent, os.W_OK)
        parent = config.output if to_output else weights.parent
        file = weights.name if parent.resolve() == weights.parent.resolve() else str(weights.absolute())
        identity = Identity.of(Weights(file, self.stored.checksum), self.split, config)
        if self._names_output:
            return identity, parent / MAIN_FOLDER
        as_trained = config.data == trained.data and identity.settings == inference_settings(trained)
        is_runs_own = as_trained and file == MODEL_FILE and is_run_folder(parent)
        return identity, choose_folder(parent, identity, self.split, is_runs_own=is_runs_own)

    def run(self, cluster: Ranks) -> tuple[Record, Path]:
        """Score the split and write the results. Returns the metrics and their folder. Every rank must call it."""
        predictor = build_predictor(self.stored, self.config, self._device)
        identity, folder = cluster.allgather(self.place() if cluster.rank == 0 else None)[0]
        metrics = evaluate_split(predictor, self.split, identity, folder, cluster)
        if not metrics["images"]:
            raise InputError(f"No image of `{self.split.name}` could be read. Check it with `upsnet check-data`.")
        return metrics, folder


def validation_pq(predictor: Predictor, split: Split, cluster: Ranks, max_images: int | None = None) -> Means:
    """Compute PQ alone, on a fixed subset of at most `max_images`. Nothing is written or logged.

    Every rank must call it, and gets the same result. Unreadable images are left out.
    """

    def score(index: int, truth: Labelled) -> PQStat | Later[PQStat]:
        prediction = as_prediction(truth.image, predictor.segment(truth.image), split.categories)
        finish = partial(pq_stat, truth, prediction)
        return finish() if truth.ids.size > _MOST_QUEUED_PIXELS else Later(finish)

    indices = evenly_spaced(len(split), max_images) if split.labelled else []
    stats = (outcome for outcome in map_images(score, split, indices, cluster) if isinstance(outcome, PQStat))
    return mean_pq(sum(stats, PQStat.empty(len(split.categories))), split.categories)


def validation_box_ap(predictor: Predictor, split: Split, cluster: Ranks, max_images: int) -> float | None:
    """Compute box AP as `validation_pq` does PQ, for a split whose things have no masks."""

    def score(index: int, truth: Labelled) -> ImageResult | Later[ImageResult]:
        return _run_model(predictor, split, set(), index, truth)

    totals = Totals(split.categories)
    for outcome in map_images(score, split, evenly_spaced(len(split), max_images), cluster):
        if isinstance(outcome, ImageResult) and outcome.scores:
            totals.add(outcome.scores)
    return totals.metrics()["box_ap"]


def evaluate_run(predictor: Predictor, checksum: str, split: Split, config: Config, cluster: Ranks) -> Record:
    """Score the model that a run has just saved, whose tensors have this `checksum`, into the run's `eval/`."""
    identity, folder = Identity.of(Weights(MODEL_FILE, checksum), split, config), config.output
    if cluster.rank == 0:
        folder = choose_folder(config.output, identity, split, is_runs_own=True)
    return evaluate_split(predictor, split, identity, folder, cluster)


def evaluate_split(predictor: Predictor, split: Split, identity: Identity, folder: Path, cluster: Ranks) -> Record:
    """Score a split in full, write the results to `folder`, and return what `metrics.json` holds.

    Every rank must call it, and gets the same metrics. Only the `folder` of rank 0 is used.
    """
    has_objects = split.labelled and split.categories.num_things > 0
    swept = set(evenly_spaced(len(split), THRESHOLD_IMAGES if has_objects else 0))
    outcomes = map_images(partial(_run_model, predictor, split, swept), split, range(len(split)), cluster)
    if cluster.rank == 0:
        metrics = _collect(outcomes, predictor, split, identity, folder)
        _log_outcome(metrics, split, folder)
    else:
        metrics = {}
        for _ in outcomes:
            pass
    return cluster.allgather(metrics)[0]


def _run_model(
    predictor: Predictor, split: Split, swept: set[int], index: int, truth: Labelled
) -> ImageResult | Later[ImageResult]:
    """Run the model on one image, and have it scored. An image in `swept` is also scored at the other thresholds."""
    size, test = (truth.image.shape[0], truth.image.shape[1]), predictor.test
    thresholds: list[float | None] = []
    others: Iterable[Segmentation] = ()
    if predictor.backend.is_exported:  # the file's whole graph is scored, as other programs will run it
        whole = predictor.predict(truth.image, to_score=True)
        found = Segmentation(whole.ids, whole.classes, whole.scores)
    else:
        own = None if test.class_thresholds else test.score_threshold
        tried = [threshold for threshold in THRESHOLDS if threshold != own and index in swept]
        heads = predictor.forward(truth.image, min(tried, default=1), for_ap=True)
        found, thresholds = predictor.fuse(heads, size), [own, *tried] if tried else []
        others = fuse_at_thresholds(predictor, heads, size, tried, test)
    score = partial(_score, split, index, truth, found, thresholds)
    return score(others) if truth.ids.size > _MOST_QUEUED_PIXELS else Later(partial(score, list(others)))


def _score(
    split: Split,
    index: int,
    truth: Labelled,
    found: Segmentation,
    thresholds: list[float | None],
    others: Iterable[Segmentation],
) -> ImageResult:
    """Score one image. AP is left out if `found` has no detections, and mIoU if it has no semantic classes.

    `others` are its segmentations at other score thresholds. If there are any, `thresholds` lists that of `found` and
    then theirs; None stands for a threshold for each class.
    """
    categories, size = split.categories, (truth.image.shape[0], truth.image.shape[1])
    prediction = as_prediction(truth.image, found, categories)
    detected = [] if found.detections is None else detected_instances(found.detections, size)
    scores = None
    if split.labelled:
        truth = truth._replace(image=prediction.image)  # 8-bit RGB, which each further prediction takes at no cost
        matching, matches, overlap = match_segments(truth, prediction), {}, np.zeros((2, len(categories)), np.int64)
        stats = [matching.stat(), *(other.stat() for _, other in match_each(others, truth, categories))]
        if found.detections is not None:
            instances = split.instances(index)
            instances = labelled_instances(truth, categories) if instances is None else instances
            matches = match(instances, detected, truth.is_partial)
            matches = {key: each for key, each in matches.items() if key[0] == "box" or key[1] not in truth.boxed}
        if found.semantic is not None:
            overlap = semantic_overlap(truth, found.semantic, len(categories))
        scores = Scores(
            stat=stats[0],
            verdicts=judge(matching),
            areas=class_areas(matching),
            unlabelled=(int((truth.ids == 0).sum()), truth.ids.size),
            semantic=overlap,
            matches=matches,
            by_threshold=dict(zip(thresholds, stats, strict=False)),
        )
    png = encode_ids(found.ids)
    return ImageResult(index, size, png, found.classes, found.scores, prediction.segments, detected, scores)


def _collect(
    outcomes: Iterator[ImageResult | Skipped], predictor: Predictor, split: Split, identity: Identity, folder: Path
) -> Record:
    """Add up and write the images' results as they come, and return the metrics."""
    from upsnet.data.autoconfig.fitting import unlabelled_advice  # imports torch, which comparing results does not need

    totals, problems, backend = Totals(split.categories), [], predictor.backend
    with open_results(folder, split, identity) as results:
        with progress(len(split), f"Evaluating on {split.name}") as bar:
            for outcome in outcomes:
                if isinstance(outcome, Skipped):
                    log.warning("%s", outcome.reason)
                    problems.append(outcome.reason)
                else:
                    results.add(outcome)
                    if outcome.scores:
                        totals.add(outcome.scores)
                bar.advance()
        figures = totals.metrics()
        unlabelled = (figures["unlabelled"] or 0) / 100
        facts = {
            "split": split.name,
            "images": len(split) - len(problems),
            "unreadable": len(problems) + split.repairs.get(UNREADABLE, 0),  # some were left out on opening it
            "problems": problems,
            "notes": [*split.notes, *[_ID_MAPS_ONLY] * backend.is_exported, *[_PARTIAL] * split.is_partial],
            "advice": None if backend.config.learn_unlabelled or split.is_partial else unlabelled_advice(unlabelled),
        }
        metrics = as_stored(identity.as_record() | facts | figures)
        if metrics["images"]:  # an evaluation of nothing must not displace a real one
            results.publish(metrics)
    if backend.is_exported:
        log.info("%s", _ID_MAPS_ONLY)
    return metrics


def _log_outcome(metrics: Record, split: Split, folder: Path) -> None:
    if metrics["unreadable"]:
        log.warning("Images of %s that could not be read, and are not scored: %d", split.name, metrics["unreadable"])
    if not metrics["images"]:
        return
    if metrics["advice"]:
        log.info("%s", metrics["advice"])
    if split.labelled:
        log.info("%s", summary(metrics) + f". {_PARTIAL}" * split.is_partial)
    else:
        log.info("%s has no labels to score against. A benchmark's server takes %s.", split.name, folder / SUBMISSION)
    log.info("The results are in %s", folder)
