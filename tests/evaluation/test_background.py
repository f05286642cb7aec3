"""The background that is made up for unlabelled pixels keeps its row, and enters no mean."""

import json

import numpy as np
import pytest

from tests.evaluation.helpers import (
    Copyist,
    category,
    copy_labels,
    evaluate,
    read_json,
    save_untrained_model,
    segments,
    validation,
    write_split,
)
from tests.evaluation.test_tuning import BOTH, CLASSES, trials
from tests.report.test_page import Page, write_lines
from upsnet.commands.evaluate import print_scores
from upsnet.config import TestConfig
from upsnet.evaluation.evaluate import validation_pq
from upsnet.evaluation.metrics import group_rows, summary
from upsnet.evaluation.ranks import Alone
from upsnet.evaluation.records import read_record
from upsnet.evaluation.tuning import THRESHOLDS, best_settings
from upsnet.report import write_report
from upsnet.report.comparison import compare, open_entrant
from upsnet.report.page import update_reports
from upsnet.storage.integrity import with_checksum
from upsnet.storage.migrations.results import read_run_log
from upsnet.structures.categories import Categories

CELL, DUST, ROAD = category(1, "cell", 1), category(2, "dust", 1), category(3, "road", 0)
IDS = np.pad(np.kron([[1, 2], [3, 0]], np.ones((12, 12), int)), 8)


class Blind(Copyist):
    """Calls every pixel background."""

    def _spoil(self, ids, classes, random):
        return np.ones_like(ids), [0]


@pytest.fixture(params=["the only stuff", "beside other stuff"])
def split(request, tmp_path):
    third = DUST if request.param == "the only stuff" else ROAD
    write_split(tmp_path / "data", "val", [CELL, third], [(IDS, segments(1, 1, third["id"]))] * 5)
    return validation(tmp_path / "data", val_split="val", **({} if third is DUST else {"background": True}))


def test_every_mean_is_over_the_users_classes(split, tmp_path):
    metrics = copy_labels(split, tmp_path / "sloppy", sloppy=True)
    own = [row for name, row in metrics["per_class"].items() if name != "background"]
    assert metrics["per_class"]["background"]["pq"] > metrics["pq"] > 0
    for key, column in {"pq": "pq", "sq": "sq", "rq": "rq", "miou": "iou"}.items():
        assert metrics[key] == pytest.approx(np.mean([row[column] for row in own]), abs=1e-3)
        assert metrics[f"{key}_stuff"] == next((row[column] for row in own if not row["isthing"]), None)
    assert validation_pq(Copyist(split, sloppy=True), split, Alone()).all == metrics["pq"]
    assert metrics["pq"] + sum(group_rows(metrics)["all"]["lost"].values()) == pytest.approx(100, abs=1e-3)

    copy_labels(split, tmp_path / "exact")
    headline = compare([open_entrant(tmp_path / name) for name in ("sloppy", "exact")]).scores[0]
    assert headline.intervals[1].difference == pytest.approx(100 - metrics["pq"], abs=1e-3)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_a_model_that_finds_nothing_leads_with_0_and_a_labelled_background_counts(tmp_path, capsys, is_labelled):
    ids, categories = np.pad(np.ones((4, 4), int), 8), [CELL, category(2, "background", 0)]
    image = (2 - ids, segments(1, 2)) if is_labelled else (ids, segments(1))
    write_split(tmp_path / "data", "val", categories[: 1 + is_labelled], [image])
    split = validation(tmp_path / "data", val_split="val")
    metrics = evaluate(Blind(split, sloppy=True), split, tmp_path / "eval")
    assert (metrics["pq"], metrics["per_class"]["background"]["pq"]) == (48 if is_labelled else 0, 96)
    assert read_json(tmp_path / "eval/analysis.json")["images"][0]["pq"] == metrics["pq"]
    first_tile = Page(update_reports(tmp_path / "eval").read_text()).text.partition("percent.")[2].strip()
    assert first_tile.startswith("PQ things0.00" if is_labelled else "PQ0.00")
    assert summary(metrics).startswith("Things PQ 0.00" if is_labelled else "PQ 0.00")
    print_scores(metrics)
    printed = capsys.readouterr().out
    assert "missed 100.0" in printed and ("not in the means" in printed) != is_labelled


def test_the_background_does_not_pull_the_tuned_threshold(split):
    background = next(c for c in split.categories if c.name == "background")
    made_up = Categories((background, *CLASSES.members[1:]))
    plain, pulled = (trials([99, 0, 0, 0], [0.3] * 4) for _ in range(2))
    pulled.iou[..., 0] *= np.array(THRESHOLDS)[:, None] * 5

    def threshold(stat, categories):
        return best_settings(stat, categories, TestConfig(), BOTH)["test.score_threshold"]

    assert threshold(pulled, made_up) == threshold(plain, made_up) < threshold(pulled, CLASSES)


def test_results_that_averaged_the_background_are_read_without_it(split, tmp_path, monkeypatch):
    new = copy_labels(split, tmp_path / "new", sloppy=True)
    with monkeypatch.context() as patch:
        patch.setattr("upsnet.evaluation.metrics._MADE_UP", None)
        assert copy_labels(split, tmp_path / "old", sloppy=True)["pq"] > new["pq"]
    names = ("metrics.json", "analysis.json", "examples.json")
    for path in (tmp_path / "old" / name for name in names):
        record = json.loads(path.read_text().replace('"made_up": false,', "")) | {"format_version": 2}
        path.write_text(json.dumps(with_checksum(record)))
    metrics, analysis, examples = (read_record(tmp_path / "old" / name) for name in names)

    means = [name + group for name in ("pq", "sq", "rq", "miou") for group in ("", "_things", "_stuff")]
    assert [metrics[key] for key in means] == pytest.approx([new[key] for key in means], abs=1e-3)
    assert metrics["per_class"] == new["per_class"]
    expected = read_json(tmp_path / "new/analysis.json")
    by_image = pytest.approx({row["file_name"]: row["pq"] for row in expected["images"]}, abs=1e-3)
    for rows in (analysis["images"], examples["best"] + examples["worst"]):
        assert {row["file_name"]: row["pq"] for row in rows} == by_image
    curve = [row["pq"] if new["pq_stuff"] is None else None for row in expected["by_threshold"]]
    assert [row["pq"] for row in analysis["by_threshold"]] == curve != []


@pytest.mark.parametrize("split", ["the only stuff"], indirect=True)
def test_validations_that_averaged_the_background_are_read_without_it(split, tmp_path):
    old = {"step": 5, "kind": "validation", "message": "PQ 66.00", "pq": 66, "pq_things": 35, "pq_stuff": 97}
    new = {"step": 9, "kind": "validation", "message": "PQ 40.00", "pq": 40, "pq_things": 40}
    write_lines(events := tmp_path / "events.jsonl", [old, new])
    save_untrained_model(tmp_path / "best.safetensors", CLASSES)
    assert read_run_log(events) == [old, new]
    for name in ("best.safetensors", "model.safetensors"):  # a run that was killed has only the first
        (tmp_path / "best.safetensors").unlink()
        save_untrained_model(tmp_path / name, split.categories)
        assert [event["pq"] for event in read_run_log(events)] == [35, 40]
    text = Page(write_report(tmp_path).read_text()).text
    assert "PQ 35.00" in text and "PQ 66.00" not in text
