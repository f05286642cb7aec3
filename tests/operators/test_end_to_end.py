"""The last part of `make gpu-check`: the demo's model through every command, on the GPU where there is one."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

from lib.compile import ROOT

pytestmark = pytest.mark.slow

DEPENDENCIES = ["cv2", "yaml", "pydantic", "rich", "pycocotools", "safetensors", "huggingface_hub", "tensorboard"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 150 if torch.cuda.is_available() else 8


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    for name in DEPENDENCIES:
        pytest.importorskip(name)
    from upsnet.data.scenes import write_scenes

    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, train=32, val=4, size=128)
    return root


def upsnet(*arguments):
    """Needs no installed package. Returns what the command printed."""
    command = [sys.executable, "-c", "import sys, upsnet.cli; sys.exit(upsnet.cli.main())", *map(str, arguments)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "slower torch path" not in output
    return output


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_train_resume_evaluate_and_predict(scenes, tmp_path, precision):
    run, weights = tmp_path / "run", tmp_path / "run/model.safetensors"
    data = [f"data.root={scenes}"]
    train = ["train", "--cfg", "demo", *data, f"output={run}", f"train.precision={precision}", "train.minutes=null"]
    train += ["train.log_every=1", "train.warmup_steps=2"]
    started = upsnet(*train, f"train.steps={STEPS}", "train.final_eval=false")
    assert ("with a GPU each" in started) == (DEVICE == "cuda")
    assert f"step {STEPS}" in upsnet(*train, f"train.steps={2 * STEPS}")

    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(1, 2 * STEPS + 1))
    losses = [record["loss"] for record in records if record.get("loss") is not None]
    assert all(map(math.isfinite, losses)) and sum(losses[-3:]) < sum(losses[:3])

    upsnet("eval", "--cfg", "demo", "--weights", weights, "--device", DEVICE, *data, f"output={tmp_path / 'again'}")
    first, again = (json.loads((folder / "eval/metrics.json").read_text()) for folder in (run, tmp_path / "again"))
    assert again["miou"] == pytest.approx(first["miou"], abs=0.1) and again["miou"] > 0

    upsnet("predict", "--weights", weights, "--device", DEVICE, "--output", tmp_path / "pictures", scenes / "val")
    assert len(list((tmp_path / "pictures/panoptic").glob("*.png"))) == 4
