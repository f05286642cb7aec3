"""The results that earlier releases stored are shown, compared and never lost."""

import json
import shutil

import pytest

from tests.evaluation.helpers import RELEASE, read_json
from tests.report.test_evaluate import checksum, contents, save_again, shown
from tests.report.test_page import Page
from upsnet import evaluate
from upsnet.cli import main
from upsnet.evaluation.results import stored_metrics
from upsnet.report import write_report

RELEASES = sorted(path.parent for path in RELEASE.parent.glob("*/finished"))


def copy_run(release, tmp_path):
    return shutil.copytree(release / "finished", tmp_path / "run")


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_stored_results_are_reported_whole_and_outlast_another_evaluation(release, tmp_path):
    run = copy_run(release, tmp_path)
    old, files = read_json(run / "eval/metrics.json"), contents(run / "eval")
    page = Page(write_report(run).read_text())
    assert shown(run / "report.html") == checksum(run / "model.safetensors")
    assert all(f"{row['pq']:.2f}" in page.text for row in [old, *old["per_class"].values()])
    assert len(page.values("src")) == len(list(run.glob("eval/*/*.jpg")))
    assert stored_metrics(run, checksum(run / "model.safetensors"))["pq"] == old["pq"]

    evaluate(run / "model.safetensors", {"data.root": RELEASE / "scenes", "test.score_threshold": 0.123, "output": run})
    (aside,) = run.glob("eval-*")
    assert {name: data for name, data in files.items() if name.name[0] != "."}.items() <= contents(aside).items()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_stored_results_are_compared_with_intervals_if_they_have_scores_by_image(release, tmp_path):
    results = copy_run(release, tmp_path) / "eval"
    assert main(["compare", str(results), str(results), "--output", str(tmp_path)]) == 0
    text = Page((tmp_path / "compare.html").read_text()).text
    assert f"{read_json(results / 'metrics.json')['pq']:.2f}" in text
    assert ("95% interval from" in text) == (results / "analysis.json").exists() != ("no scores by image" in text)


@pytest.mark.parametrize("change", ["trained on", "model written again", "moved aside"])
def test_results_that_name_no_weights_are_not_shown_for_a_model_that_may_be_another(tmp_path, change):
    run = copy_run(RELEASE, tmp_path)
    if change == "trained on":
        with (run / "events.jsonl").open("a") as events:
            events.write(json.dumps({"step": 300, "kind": "resumed", "message": ""}) + "\n")
    elif change == "model written again":
        save_again(run / "model.safetensors", step=309)
    else:
        (run / "eval").rename(run / "eval-earlier")
    assert shown(write_report(run)) is None
    assert stored_metrics(run, checksum(run / "model.safetensors")) is None
