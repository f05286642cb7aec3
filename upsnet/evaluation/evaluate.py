"""Scoring a model on a split. The ranks share the images; rank 0 adds up their scores and alone writes."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from upsnet.config import Config
from upsnet.console import progress
from upsnet.data.autoconfig.fitting import unlabelled_advice
from upsnet.data.labels import Labelled
from upsnet.data.records import UNREADABLE
from upsnet.data.split import Split
from upsnet.evaluation import thresholds
from upsnet.evaluation.average_precision import match
from upsnet.evaluation.folders import choose_folder
from upsnet.evaluation.identity import MODEL_FILE, Data, Identity, Weights
from upsnet.evaluation.masks import detected_instances, labelled_instances
from upsnet.evaluation.metrics import Metrics, Scores, Totals, class_areas, mean_percent, semantic_overlap
from upsnet.evaluation.panoptic_quality import PQStat, match_segments, tally
from upsnet.evaluation.ranks import Later, Ranks, Skipped, evenly_spaced, map_images
from upsnet.evaluation.records import SUBMISSION, as_stored
from upsnet.evaluation.results import Output, has_room, open_results
from upsnet.evaluation.table import summary
from upsnet.evaluation.verdicts import judge
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.inference.provenance import inference_settings
from upsnet.io.images import encode_ids
from upsnet.structures.outputs import Segmentation

log = logging.getLogger(__name__)

_MOST_QUEUED_PIXELS = 1 << 23
_ID_MAPS_ONLY = (
    "An ONNX file gives only id maps, so AP, mIoU and other score thresholds are left out. For those, evaluate the "
    ".safetensors file."
)


class Quality(NamedTuple):
    """PQ in percent: over all classes, things and stuff. It is None where nothing was there to score."""

    pq: float | None
    things: float | None
    stuff: float | None


@dataclass(frozen=True)
class Scored:
    index: int
    scores: Scores | None  # None where the split has no labels
    output: Output


def validation_pq(predictor: Predictor, split: Split, cluster: Ranks, max_images: int | None = None) -> Quality:
    """Work out PQ alone, on a fixed subset of at most `max_images`. Nothing is written or logged.

    Every rank must call it, and gets the same result. Unreadable images are left out.
    """

    def score(index: int, truth: Labelled) -> PQStat | Later[PQStat]:
        prediction = as_prediction(truth.image, predictor.segment(truth.image), split.categories)
        return tally(truth, prediction) if _is_large(truth) else Later(partial(tally, truth, prediction))

    indices = evenly_spaced(len(split), max_images) if split.labelled else []
    tallies = (outcome for outcome in map_images(score, split, indices, cluster) if isinstance(outcome, PQStat))
    pq, stuff = sum(tallies, PQStat.empty(len(split.categories))).qualities()["pq"], split.categories.num_stuff
    return Quality(mean_percent(pq), mean_percent(pq[stuff:]), mean_percent(pq[:stuff]))


def evaluate_run(predictor: Predictor, checksum: str, split: Split, config: Config, cluster: Ranks) -> Metrics:
    """Score the model that a run has just saved, whose tensors have this `checksum`, into the run's `eval/`."""
    weights = Weights(MODEL_FILE, checksum)
    identity = Identity(weights, Data.of(split, config), inference_settings(config))
    folder = config.output
    if cluster.rank == 0:
        folder = choose_folder(config.output, identity, partial(has_room, split), is_runs_own=True)
    return evaluate_split(predictor, split, identity, folder, cluster)


def evaluate_split(predictor: Predictor, split: Split, identity: Identity, folder: Path, cluster: Ranks) -> Metrics:
    """Score a split in full, and write the results to `folder`. Returns what `metrics.json` holds.

    Every rank must call it, and gets the same metrics. Only the `folder` of rank 0 counts.
    """
    score: Callable[[int, Labelled], Scored | Later[Scored]]
    if predictor.backend.is_exported:
        score, notes = partial(_score_id_map, predictor, split), [_ID_MAPS_ONLY]
    else:
        has_objects = split.labelled and split.categories.num_things > 0
        swept = set(evenly_spaced(len(split), thresholds.MOST_IMAGES if has_objects else 0))
        score, notes = partial(_run_model, predictor, split, swept), []
    outcomes = map_images(score, split, range(len(split)), cluster)
    if cluster.rank == 0:
        metrics = _collect(outcomes, split, identity, folder, predictor.backend.config.learn_unlabelled, notes)
        for note in notes:
            log.info("%s", note)
        _log_outcome(metrics, split, folder)
    else:
        metrics = {}
        for _ in outcomes:
            pass
    return cluster.allgather(metrics)[0]


def _run_model(
    predictor: Predictor, split: Split, swept: set[int], index: int, truth: Labelled
) -> Scored | Later[Scored]:
    """Run the model on one image, and have it scored. If it is among `swept`, other score thresholds are tried too."""
    shape, own = (truth.image.shape[0], truth.image.shape[1]), thresholds.own_threshold(predictor.test)
    others = [threshold for threshold in thresholds.THRESHOLDS if threshold != own and index in swept]
    heads = predictor.forward(truth.image, min(others, default=1), for_ap=True)
    score = partial(_score, split, index, truth, predictor.fuse(heads, shape), [own, *others] if others else [])
    at_others = thresholds.fuse_at_thresholds(predictor, heads, shape, others, predictor.test)
    return score(at_others) if _is_large(truth) else Later(partial(score, list(at_others)))


def _is_large(truth: Labelled) -> bool:
    """Whether to score an image at once, as several such in a queue would multiply the memory."""
    return truth.ids.size > _MOST_QUEUED_PIXELS


def _score(
    split: Split,
    index: int,
    truth: Labelled,
    found: Segmentation,
    tried: list[float | None],
    others: Iterable[Segmentation],
) -> Scored:
    """`tried` lists the thresholds of `found` and of the `others`, if there are any."""
    categories, shape = split.categories, (truth.image.shape[0], truth.image.shape[1])
    prediction = as_prediction(truth.image, found, categories)
    detected = [] if found.detections is None else detected_instances(found.detections, shape)
    truth = truth._replace(image=prediction.image)  # 8-bit RGB, which each further prediction takes at no cost
    output = Output(shape, encode_ids(prediction.ids), prediction.classes, prediction.segments, detected)
    if not split.labelled:
        return Scored(index, None, output)
    matching, instances = match_segments(truth, prediction), split.instances(index)
    tallies = [matching.tally(), *(other.tally() for _, other in thresholds.match_each(others, truth, categories))]
    scores = Scores(
        tally=tallies[0],
        verdicts=judge(matching),
        areas=class_areas(matching),
        unlabelled=(int((truth.ids == 0).sum()), truth.ids.size),
        semantic=semantic_overlap(truth, found.semantic, len(categories)),
        matches=match(labelled_instances(truth, categories) if instances is None else instances, detected),
        by_threshold=dict(zip(tried, tallies, strict=False)),
    )
    return Scored(index, scores, output)


def _score_id_map(predictor: Predictor, split: Split, index: int, truth: Labelled) -> Scored:
    """`_score` for an exported file, which gives neither detections nor semantic classes."""
    predictor.check_scorable(truth.image)
    prediction, shape = predictor.predict(truth.image), (truth.image.shape[0], truth.image.shape[1])
    output = Output(shape, encode_ids(prediction.ids), prediction.classes, prediction.segments, [])
    if not split.labelled:
        return Scored(index, None, output)
    matching = match_segments(truth, prediction)
    scores = Scores(
        tally=matching.tally(),
        verdicts=judge(matching),
        areas=class_areas(matching),
        unlabelled=(int((truth.ids == 0).sum()), truth.ids.size),
        semantic=np.zeros((2, len(split.categories)), np.int64),
        matches={},
        by_threshold={},
    )
    return Scored(index, scores, output)


def _collect(
    outcomes: Iterator[Scored | Skipped],
    split: Split,
    identity: Identity,
    folder: Path,
    learns_unlabelled: bool,
    notes: list[str],
) -> Metrics:
    totals, problems = Totals(split.categories), []
    with open_results(folder, split, identity) as results:
        with progress(len(split), f"Evaluating on {split.name}") as bar:
            for outcome in outcomes:
                if isinstance(outcome, Skipped):
                    log.warning("%s", outcome.reason)
                    problems.append(outcome.reason)
                else:
                    results.add(outcome.index, outcome.output, outcome.scores)
                    if outcome.scores:
                        totals.add(outcome.scores)
                bar.advance()
        figures = totals.metrics()
        facts = {
            "split": split.name,
            "images": len(split) - len(problems),
            "unreadable": len(problems) + split.repairs.get(UNREADABLE, 0),  # some were left out on opening it
            "problems": problems,
            "notes": [*split.notes, *notes],
            "advice": None if learns_unlabelled else unlabelled_advice((figures["unlabelled"] or 0) / 100),
        }
        metrics = as_stored(identity.as_record() | facts | figures)
        if metrics["images"]:  # an evaluation of nothing must not displace a real one
            results.publish(metrics)
    return metrics


def _log_outcome(metrics: Metrics, split: Split, folder: Path) -> None:
    if metrics["unreadable"]:
        log.warning("Images of %s that could not be read, and are not scored: %d", split.name, metrics["unreadable"])
    if not metrics["images"]:
        return
    if metrics["advice"]:
        log.info("%s", metrics["advice"])
    if split.labelled:
        log.info("%s", summary(metrics))
    else:
        log.info("%s has no labels to score against. A benchmark's server takes %s.", split.name, folder / SUBMISSION)
    log.info("The results are in %s", folder)
