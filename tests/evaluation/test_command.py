import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.evaluation.helpers import (
    TINY,
    Copyist,
    copy_labels,
    evaluate,
    on_ranks,
    read_json,
    reference_pq,
    save_untrained_model,
    validation,
)
from upsnet.cli import main
from upsnet.config import load_config
from upsnet.data.scenes import write_scenes
from upsnet.evaluation.evaluate import Evaluation
from upsnet.inference.loading import configure
from upsnet.weights.model_file import read_model

REPOSITORY = Path(__file__).parents[2]


def horovodrun(ranks, *arguments):
    pytest.importorskip("horovod")
    launcher = [Path(sys.executable).with_name("horovodrun"), "--gloo", "-np", str(ranks), sys.executable]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*launcher, *arguments], cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, train=1, val=5, size=64)
    return root


@pytest.fixture(scope="module")
def weights(scenes, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    settings = [f"data.root={scenes}", "test.max_instances=7", "model.rpn.test_proposals=21"]
    return save_untrained_model(path, validation(scenes).categories, *settings)


@pytest.mark.parametrize("count", [2, 13], ids=["fewer than the ranks", "two ranks idle in the last round"])
def test_each_image_counts_once_on_ranks_that_do_not_divide_the_split(tmp_path, count):
    write_scenes(tmp_path / "data", train=1, val=count, size=64)
    split = validation(tmp_path / "data")

    def work(cluster):
        predictor = Copyist(split, sloppy=True)
        return evaluate(predictor, split, tmp_path / f"eval{cluster.rank}", cluster), predictor.calls

    metrics, calls = zip(*on_ranks(3, work), strict=True)
    alone = copy_labels(split, tmp_path / "alone", sloppy=True)
    assert metrics == (alone,) * 3
    assert sum(calls) == alone["images"] == count
    assert max(calls) - min(calls) == 1
    assert [path.name for path in tmp_path.glob("eval*")] == ["eval0"]
    for name in ("panoptic.json", "instances.json"):
        assert (tmp_path / "eval0" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


def test_the_script_shards_under_horovodrun(assets, scenes, weights, tmp_path):
    settings = [f"data.root={scenes}", f"output={tmp_path}", "test.score_threshold=0.01"]
    output = horovodrun(2, "tools/eval.py", "--cfg", TINY, "--weight_path", weights, *settings)
    assert output.count("on 5 images of val") == 1
    expected = reference_pq(assets, scenes / "annotations/panoptic_val.json", tmp_path / "eval/panoptic.json")
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert sum(row["fp"] for row in metrics["per_class"].values()) > 0


def test_without_an_experiment_the_stored_config_applies_and_the_report_follows(weights, tmp_path):
    assert main(["eval", f"output={tmp_path}", "--weights", str(weights)]) == 0
    assert len(read_json(tmp_path / "eval/instances.json")) == 5 * 7
    assert "Scored on 5 images" in (tmp_path / "eval/report.html").read_text()


def test_the_weights_give_the_network_and_what_was_fitted_and_overrides_win(weights):
    stored, experiment = read_model(weights), load_config("small_r18")
    assert "test.max_instances" in experiment.auto
    config = configure(stored, experiment, [])
    assert config.model == stored.config.model
    assert config.test.stuff_area_limit == experiment.test.stuff_area_limit != stored.config.test.stuff_area_limit
    assert (config.test.size, config.test.max_instances) == (stored.config.test.size, 7)
    config = configure(stored, experiment, ["test.max_instances=9", "model.rpn.test_proposals=50"])
    assert (config.test.max_instances, config.model.rpn.test_proposals) == (9, 50)
    assert configure(stored, load_config(TINY), []).test.max_instances == 10
    assert configure(stored, load_config(TINY), ["test.max_instances=auto"]).test.max_instances == 7


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("model.fpn.channels=32", "`model.fpn.channels` is 16 in the weights"),
        ("data.val_split=nowhere", "nowhere"),
        ("test.sise=3", "test.size"),
        ("--device=cuda:99", "no device `cuda:99`"),
    ],
)
def test_a_bad_request_is_refused_with_one_message(weights, tmp_path, capsys, argument, named):
    assert main(["eval", "--weights", str(weights), f"output={tmp_path}/run", argument]) == 2
    message = capsys.readouterr().err
    assert message.count(named) == 1
    assert "Traceback" not in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["smooth_outlines", "find_scale", "raise_caps"])
def test_a_model_is_scored_as_it_predicts_unless_the_experiment_says(scenes, tmp_path, name):
    weights = save_untrained_model(tmp_path / "model.safetensors", validation(scenes).categories, f"test.{name}=false")
    for line, wanted in [("", False), (f"test.{name}: true", True)]:
        (tmp_path / "mine.yaml").write_text(f"data: {{root: {scenes}}}\n{line}")
        assert getattr(Evaluation(weights, experiment=str(tmp_path / "mine.yaml")).config.test, name) is wanted


def test_an_unreadable_image_gives_the_other_scores_and_exit_code_2(weights, tmp_path):
    write_scenes(tmp_path, train=1, val=3, size=64)
    image = validation(tmp_path).info(0).path
    image.write_bytes(image.read_bytes()[:200])
    assert main(["eval", "--weights", str(weights), f"data.root={tmp_path}", f"output={tmp_path / 'out'}"]) == 2
    assert read_json(tmp_path / "out/eval/metrics.json")["images"] == 2
