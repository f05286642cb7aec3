"""One pass over a split, shared among the ranks.

Ranks work in rounds of a few images each. After a round they exchange what they found, and rank 0 adds it up in
the split's order and writes it. So memory is bounded, only rank 0 needs the output folder, and the figures do not
depend on the number of ranks.
"""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from upsnet.console import console, progress
from upsnet.data.images import encode_ids
from upsnet.data.records import UNREADABLE
from upsnet.data.splits import Labelled, Split, UnreadableImage
from upsnet.evaluation.average_precision import match
from upsnet.evaluation.masks import detected_instances, labelled_instances
from upsnet.evaluation.metrics import FORMAT_VERSION, Metrics, Scores, Totals, mean_percent, semantic_overlap
from upsnet.evaluation.panoptic_quality import Tally, tally
from upsnet.evaluation.results import SUBMISSION, Output, open_results
from upsnet.evaluation.table import metrics_table, summary
from upsnet.inference.predictor import Predictor, as_prediction

log = logging.getLogger(__name__)

IMAGES_PER_ROUND = 4  # on each rank


class Ranks(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def allgather(self, item: Any, /) -> list[Any]: ...


@dataclass(frozen=True)
class Scored:
    index: int
    scores: Scores
    output: Output | None


@dataclass(frozen=True)
class Skipped:
    index: int
    reason: str


def evaluate(predictor: Predictor, split: Split, folder: Path | None, cluster: Ranks) -> Metrics:
    """Score a split, and write the results to `folder`. Every rank must call it, and gets the same metrics.

    With no folder only PQ is worked out, and nothing is written.
    """
    outcomes = _run_rounds(predictor, split, cluster, in_full=folder is not None)
    if cluster.rank == 0:
        metrics = _collect(outcomes, split, folder)
        _announce(metrics, split, folder)
    else:
        metrics = {}
        for _ in outcomes:
            pass
    return cluster.allgather(metrics)[0]


def _run_rounds(predictor: Predictor, split: Split, cluster: Ranks, in_full: bool) -> Iterator[Scored | Skipped]:
    """The outcome for each image, in order, on every rank."""
    per_round = IMAGES_PER_ROUND * cluster.size
    with ThreadPoolExecutor(1) as reader:  # decodes the next image while the model runs
        for start in range(0, len(split), per_round):
            indices = range(start + cluster.rank, min(start + per_round, len(split)), cluster.size)
            mine: list[Scored | Skipped] = []
            for index, reading in [(index, reader.submit(split.read, index)) for index in indices]:
                try:
                    mine.append(_score(predictor, split, index, reading.result(), in_full))
                except UnreadableImage as error:
                    mine.append(Skipped(index, str(error)))
            gathered = [outcome for part in cluster.allgather(mine) for outcome in part]
            yield from sorted(gathered, key=lambda outcome: outcome.index)


def _score(predictor: Predictor, split: Split, index: int, truth: Labelled, in_full: bool) -> Scored:
    categories, shape = split.categories, (truth.image.shape[0], truth.image.shape[1])
    found = predictor.segment(truth.image, detections=in_full)
    prediction = as_prediction(truth.image, found, categories)
    scores = Scores(tally(truth, prediction) if split.labelled else Tally.empty(len(categories)))
    if not in_full:
        return Scored(index, scores, None)
    detected = [] if found.detections is None else detected_instances(found.detections, shape)
    if split.labelled:
        instances = split.instances(index)
        scores = Scores(
            scores.tally,
            semantic_overlap(truth, found.semantic.cpu().numpy(), len(categories)),
            match(labelled_instances(truth, categories) if instances is None else instances, detected),
        )
    return Scored(index, scores, Output(shape, encode_ids(prediction.ids), prediction.segments, detected))


def _collect(outcomes: Iterator[Scored | Skipped], split: Split, folder: Path | None) -> Metrics:
    totals, problems = Totals(split.categories), []
    with nullcontext() if folder is None else open_results(folder, split) as results:
        with progress(len(split), f"Evaluating on {split.name}") as bar:
            for outcome in outcomes:
                if isinstance(outcome, Skipped):
                    log.warning("%s", outcome.reason)
                    problems.append(outcome.reason)
                else:
                    totals.add(outcome.scores)
                    if results and outcome.output:
                        pq = mean_percent(outcome.scores.tally.qualities()["pq"])
                        results.add(outcome.index, outcome.output, pq)
                bar.advance()
        metrics = {
            "format_version": FORMAT_VERSION,
            "split": split.name,
            "images": len(split) - len(problems),
            "unreadable": len(problems) + split.repairs.get(UNREADABLE, 0),  # some were left out on opening it
            "problems": problems,
            **totals.metrics(),
        }
        if results and metrics["images"]:  # an evaluation of nothing must not displace a real one
            results.publish(metrics)
    return metrics


def _announce(metrics: Metrics, split: Split, folder: Path | None) -> None:
    if metrics["unreadable"]:
        log.warning("Images of %s that could not be read, and are not scored: %d", split.name, metrics["unreadable"])
    if not metrics["images"]:
        return
    if split.labelled:
        if folder is not None:
            console.print(metrics_table(metrics))
        log.info("%s", summary(metrics))
    elif folder is not None:
        log.info("%s has no labels to score against. A benchmark's server takes %s.", split.name, folder / SUBMISSION)
    if folder is not None:
        log.info("The results are in %s", folder)
