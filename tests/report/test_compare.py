import copy
import shutil

import pytest

from tests.evaluation.helpers import RELEASE, read_json
from tests.report.test_page import Page
from upsnet import evaluate
from upsnet.cli import main
from upsnet.data.scenes import write_scenes
from upsnet.evaluation.evaluate import Evaluation
from upsnet.report.comparison import compare, open_entrant

DATA = f"data.root={RELEASE / 'scenes'}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A trained run of the first release, and a copy of its model that is scored so strictly that it finds nothing."""
    root = tmp_path_factory.mktemp("runs")
    shutil.copytree(RELEASE / "finished", root / "lenient")
    (root / "<u>strict").mkdir()
    evaluate(shutil.copy(root / "lenient/model.safetensors", root / "<u>strict"), [DATA, "test.score_threshold=1"])
    open_entrant(root / "lenient", [DATA])
    return root / "lenient", root / "<u>strict"


def test_runs_stand_side_by_side_with_their_keys_and_an_interval(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(Evaluation, "run")  # the stored results must serve
    assert main(["compare", *map(str, runs), "--output", str(tmp_path)]) == 0
    first, second = (open_entrant(run).metrics["pq"] for run in runs)
    page = Page((tmp_path / "compare.html").read_text())
    for text in (capsys.readouterr().out, page.text):
        assert f"<u>strict against lenient: PQ {second - first:+.2f}" in text and "does not explain" in text
        assert "test.score_threshold" in text and "test.size" not in text
    assert "u" not in {tag for tag, _ in page.tags}


def test_a_model_equals_itself_however_it_is_named(runs):
    comparison = compare([open_entrant(runs[1] / name) for name in ("", "model.safetensors", "eval")])
    assert comparison.scores[0].intervals == [None, (0, 0, 0), (0, 0, 0)]
    assert (comparison.differing, comparison.warnings) == ({}, [])


def test_a_model_with_a_further_class_is_compared_by_name(runs):
    first = open_entrant(runs[0])
    second = copy.deepcopy(first)
    second.analysis["classes"].insert(0, "new")
    second.metrics["per_class"]["new"] = dict.fromkeys(first.metrics["per_class"]["sky"]) | {"isthing": False}
    for image in second.analysis["images"]:
        image["sums"] = [[index + 1, *rest] for index, *rest in image["sums"]]
    comparison = compare([first, second])
    assert not comparison.warnings
    assert {row.intervals[1] for row in comparison.scores[:3] + comparison.classes} == {(0, 0, 0)}


def test_other_data_is_refused_or_else_flagged_without_an_interval(runs, tmp_path, capsys):
    write_scenes(tmp_path / "data", train=1, val=4, size=64, seed=7)
    evaluate(runs[0] / "model.safetensors", {"data.root": tmp_path / "data", "output": tmp_path})
    assert read_json(tmp_path / "eval/metrics.json")["images"] == open_entrant(runs[0]).metrics["images"]
    words = ["compare", str(runs[0]), str(tmp_path / "eval"), "--output", str(tmp_path)]
    assert main(words) == 2 and "PQ" not in capsys.readouterr().out and not (tmp_path / "compare.html").exists()
    assert main([*words, "--other-data"]) == 0
    comparison = compare([open_entrant(runs[0]), open_entrant(tmp_path / "eval")], other_data=True)
    assert "other data" in comparison.warnings[0] and "other data" in comparison.write_page(tmp_path).read_text()
    assert not comparison.verdicts() and not any(any(row.intervals) for row in comparison.scores + comparison.classes)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["nowhere"], "nowhere: no such file"),
        ([str(RELEASE / "finished/eval"), "test.size=32"], "Give the model instead"),
    ],
)
def test_what_cannot_be_compared_gets_one_message(runs, tmp_path, capsys, words, named):
    assert main(["compare", *words, str(runs[0]), "--output", str(tmp_path / "page")]) == 2
    assert named in capsys.readouterr().err
    assert not (tmp_path / "page").exists()
