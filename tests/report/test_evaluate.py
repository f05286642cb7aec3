"""`upsnet.evaluate`: where results go, what they name, and what the report shows."""

import json
import logging
import random
import re
import shutil
import signal
import subprocess
import sys
import threading

import cv2
import numpy as np
import pytest
import torch

from tests.data.test_joining import export
from tests.evaluation.helpers import RELEASE, TINY, read_json, save_untrained_model, validation
from upsnet import evaluate
from upsnet.cli import main
from upsnet.config import DataConfig
from upsnet.data.opening import open_training
from upsnet.data.scenes import write_scenes
from upsnet.errors import InputError
from upsnet.evaluation.evaluate import Evaluation
from upsnet.evaluation.results import STAGING, stored_metrics
from upsnet.report import write_report
from upsnet.storage.integrity import tensor_checksum
from upsnet.storage.ownership import LEDGER, OutputFolder
from upsnet.weights.model_file import read_model, save_model

STARTED = {"step": 0, "kind": "started", "message": "Training from step 0"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_scenes(root / "own", train=1, val=1, size=64)
    write_scenes(root / "other", train=1, val=2, size=64)
    return root


@pytest.fixture
def run(data, tmp_path):
    folder = tmp_path / "run"
    train(data, folder / "model.safetensors", seed=0)
    (folder / "events.jsonl").write_text(json.dumps(STARTED) + "\n")
    return folder


def train(data, path, seed):
    path.unlink(missing_ok=True)
    settings = [f"data.root={data / 'own'}", f"output={path.parent}"]
    return save_untrained_model(path, validation(data / "own").categories, *settings, seed=seed)


def save_again(path, **marks):
    stored = read_model(path)
    path.unlink()
    save_model(path, stored.state, stored.config, stored.categories, **marks)


def checksum(weights):
    return tensor_checksum(read_model(weights).state)


def shown(page):
    return next(iter(re.findall(r'name="upsnet-weights" content="(\w+)"', page.read_text())), None)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored_results(parent):
    return {path.parent.name: read_json(path) for path in parent.glob("eval*/metrics.json")}


def test_it_returns_what_it_writes_which_names_weights_data_and_settings(data, run):
    metrics = evaluate(str(run / "model.safetensors"))
    assert stored_results(run) == {"eval": metrics}
    assert metrics["weights"] == {"file": "model.safetensors", "checksum": checksum(run / "model.safetensors")}
    assert (metrics["data"]["source"], metrics["data"]["split"]) == (str(data / "own"), "val")
    assert metrics["settings"]["test.score_threshold"] == 0.01
    assert shown(run / "report.html") == metrics["weights"]["checksum"]
    assert evaluate(run / "model.safetensors") == metrics
    assert stored_results(run) == {"eval": metrics}


def test_other_weights_data_or_settings_replace_nothing(data, run):
    own = evaluate(run / "model.safetensors")
    before, page = contents(run / "eval"), (run / "report.html").read_bytes()
    requests = [
        (train(data, run / "best.safetensors", seed=1), ()),
        (run / "model.safetensors", {"data.root": data / "other"}),
        (run / "model.safetensors", ["test.score_threshold=0.5"]),
    ]
    others = [evaluate(*request) for request in requests]
    evaluate(*requests[0])
    results = stored_results(run)
    assert len(results) == 4 and all(metrics in results.values() for metrics in [own, *others])
    assert (contents(run / "eval"), (run / "report.html").read_bytes()) == (before, page)
    assert shown(next(run.glob("eval-best-val-*")) / "report.html") == checksum(run / "best.safetensors")


def test_results_follow_a_copied_model_and_a_moved_run(run, tmp_path):
    evaluate(run / "model.safetensors")
    before = contents(run)
    (tmp_path / "copy").mkdir()
    metrics = evaluate(shutil.copy(run / "model.safetensors", tmp_path / "copy/mine.safetensors"))
    assert (stored_results(tmp_path / "copy"), contents(run)) == ({"eval": metrics}, before)
    assert shown(tmp_path / "copy/eval/report.html") == metrics["weights"]["checksum"]
    moved = run.rename(tmp_path / "moved")
    (moved / "config.yaml").write_text(read_model(moved / "model.safetensors").config.to_yaml())
    for experiment in (moved / "config.yaml", TINY):
        data = f"data.root={metrics['data']['source']}"
        assert main(["eval", "--cfg", str(experiment), "--weights", str(moved / "model.safetensors"), data]) == 0
    assert len(stored_results(moved)) == 2 and not run.exists()


def test_a_named_output_takes_the_results_and_the_earlier_ones_move_aside(data, run, tmp_path):
    first = evaluate(run / "model.safetensors", {"output": tmp_path / "scores"})
    files = {name: content for name, content in contents(tmp_path / "scores/eval").items() if name.name[0] != "."}
    second = evaluate(run / "model.safetensors", {"output": tmp_path / "scores", "data.root": data / "other"})
    assert read_json(tmp_path / "scores/eval/metrics.json") == second != first
    (aside,) = (tmp_path / "scores").glob("eval-*")
    assert files.items() <= contents(aside).items()
    assert not stored_results(run)


@pytest.mark.parametrize("still_in_use", [False, True])
def test_a_newer_model_never_shows_the_older_scores(data, run, still_in_use):
    older = evaluate(run / "model.safetensors")
    if still_in_use:
        shutil.copy(run / "model.safetensors", run / "best.safetensors")
    train(data, run / "model.safetensors", seed=1)
    assert shown(write_report(run)) is None
    assert "no evaluation yet" in (run / "report.html").read_text()
    newer = evaluate(run / "model.safetensors")
    assert shown(run / "report.html") == checksum(run / "model.safetensors")
    results = stored_results(run)
    assert (results.pop("eval"), list(results.values())) == (newer, [older] * still_in_use)


@pytest.mark.parametrize("name", ["metrics.json", "examples.json", "examples/best-1-labels.jpg"])
def test_a_damaged_result_is_named_once_left_out_and_written_again(run, caplog, name):
    evaluate(run / "model.safetensors")
    path, page = run / "eval" / name, (run / "report.html").read_text()
    sound = path.read_bytes()
    path.write_bytes(sound.replace(b'"pq": ', b'"pq": -1, "was": ', 1) if name.endswith("json") else sound[:-9])
    assert len(write_report(run).read_text()) < len(page)
    assert caplog.text.count(f"{path} is damaged") == 1
    evaluate(run / "model.safetensors")
    assert (path.read_bytes(), (run / "report.html").read_text()) == (sound, page)


def test_the_users_report_and_files_among_the_leftovers_of_a_kill_survive(run, caplog):
    evaluate(run / "model.safetensors")
    OutputFolder(run / "eval" / STAGING).claim("panoptic/left.png").write_bytes(b"half")
    (run / "eval" / STAGING / "mine.txt").write_text("mine")
    (run / "report.html").write_text("my notes")
    evaluate(run / "model.safetensors")
    assert [path.name for path in (run / "eval" / STAGING).iterdir()] == ["mine.txt"]
    assert "my notes" in [path.read_text() for path in run.glob("report*.html")]


def test_results_go_beside_a_folder_that_has_lost_its_ledger(data, run):
    older = evaluate(run / "model.safetensors")
    (run / "eval" / LEDGER).unlink()
    newer = evaluate(train(data, run / "model.safetensors", seed=1))
    results = stored_results(run)
    assert (results.pop("eval"), list(results.values())) == (older, [newer])
    assert shown(run / "report.html") == newer["weights"]["checksum"]
    assert [stored_metrics(run, each["weights"]["checksum"]) for each in (older, newer)] == [older, None]


def test_the_report_of_a_stopped_run_says_that_it_is_unfinished(run):
    assert "unfinished" not in write_report(run).read_text()
    save_again(run / "model.safetensors", step=3, unfinished=True)
    evaluate(run / "model.safetensors")
    assert "This run is unfinished: it was stopped" in (run / "report.html").read_text()


def test_pq_by_threshold_is_what_an_evaluation_at_that_threshold_gives(tmp_path):
    weights = shutil.copy(RELEASE / "finished/model.safetensors", tmp_path)
    settings = {"data.root": RELEASE / "scenes", "output": tmp_path, "test.size": 112}  # too large, so scores vary
    evaluate(weights, settings | {"test.score_threshold": 0.55})
    curve = {row["threshold"]: row["pq"] for row in read_json(tmp_path / "eval/analysis.json")["by_threshold"]}
    assert len({curve[0.2], curve[0.55], curve[0.8]}) == 3
    for threshold in (0.2, 0.8):
        assert evaluate(weights, settings | {"test.score_threshold": threshold})["pq"] == curve[threshold]


def test_it_leaves_the_process_as_found_and_prints_no_results(run, capsys):
    def state():
        logger = logging.getLogger("upsnet")
        return (
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
            (torch.get_num_threads(), cv2.getNumThreads(), threading.active_count()),
            (torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
            (logger.level, list(logger.handlers), list(logging.root.handlers), logging.root.manager.disable),
        )

    before = state()
    evaluate(run / "model.safetensors")
    with pytest.raises(InputError, match="nowhere"):
        evaluate(run / "model.safetensors", ["data.val_split=nowhere"])
    assert state() == before
    assert capsys.readouterr().out == ""


def test_a_mistyped_key_is_refused_before_torch_is_imported():
    script = """
import sys
from upsnet.cli import main
from upsnet import evaluate
try:
    evaluate("model.safetensors", {"test.sise": 3})
except ValueError as error:
    print(error)
print(main(["eval", "--weights", "model.safetensors", "test.sise=3"]), "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("Did you mean `test.size`?\n2 False\n"), done.stderr


@pytest.mark.parametrize("options", [[], ["--format", "labelme,csv"]])
def test_predictions_in_the_way_are_never_cleared(tmp_path, options):
    weights, scenes = shutil.copy(RELEASE / "finished/model.safetensors", tmp_path), RELEASE / "scenes"
    assert (
        main(["predict", "--weights", weights, "--output", str(tmp_path / "eval"), str(scenes / "val"), *options]) == 0
    )
    before = {path: path.read_bytes() for path in (tmp_path / "eval").rglob("*.*")}
    assert evaluate(weights, {"data.root": scenes})["images"] == 4
    with pytest.raises(InputError, match="upsnet predict"):
        evaluate(weights, {"data.root": scenes, "output": tmp_path})
    assert {path: path.read_bytes() for path in (tmp_path / "eval").rglob("*.*")} == before


@pytest.mark.parametrize("name", ["val", "valid"])
def test_a_lone_validation_split_is_scored_whole_unless_the_model_was_trained_on_it(tmp_path, caplog, name):
    own, other = export(tmp_path / "own", range(8), name), export(tmp_path / "other", range(8, 11), name)
    learnt, held_out = open_training(DataConfig(root=own))
    weights = save_untrained_model(tmp_path / "run/model.safetensors", learnt.categories, f"data.root={own}")

    def scored(**data):
        return Evaluation(weights, {f"data.{key}": value for key, value in data.items()}).split

    copy = shutil.copytree(own, tmp_path / "copy")
    assert scored().identity == scored(root=copy).identity == held_out.identity
    assert (len(scored(root=other)), len(scored(val_split=name))) == (3, 8)
    assert len(scored(root=[other, own])) == 3 + len(held_out) < 11
    with pytest.raises(InputError, match="there is no validation split"):
        scored(holdout=0)
    assert "cannot be opened" not in caplog.text
    shutil.rmtree(own)
    assert len(scored(root=copy)) == 8 and "`data.val_split=holdout`" in caplog.text
    assert scored(root=copy, val_split="holdout").identity == held_out.identity
