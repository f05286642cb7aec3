"""One process needs neither the kernels nor Linux. elsewhere/sitecustomize.py takes them away."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import upsnet
from tests.install.serving import served
from upsnet.cli import main
from upsnet.data.scenes import write_scenes
from upsnet.distributed import watcher
from upsnet.errors import NOT_DEPLOYED

ROOT = Path(__file__).parents[2]
ELSEWHERE = Path(__file__).with_name("elsewhere")
TRAINED = ROOT / "tests/release/0.1.0/finished/model.safetensors"
TRAIN = ["train", "--cfg", str(ROOT / "tests/tiny.yaml"), "data.root=scenes", "train.checkpoint_every=1"]
PREDICT = ["predict", "--weights", str(TRAINED), "scenes/val", "test.score_threshold=0.2"]
WAYS = {"whole": [], "tiled": ["test.scale=1", "test.tile=48"]}
MAIN = "from upsnet.cli import main; sys.exit(main())"
PROGRAM = """
import json, sys
from upsnet.cli import main
json.dump([main(words) for words in json.loads(sys.argv[1])], open("codes.json", "w"))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is Linux that pretends to be another system")


def environment():
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ELSEWHERE, ROOT])), "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """Runs the commands in one process, and gives their folder, their exit codes by name, and what they printed."""
    folder = tmp_path_factory.mktemp("elsewhere")
    write_scenes(folder / "scenes", train=4, val=2, size=96)
    commands = {
        "train": [*TRAIN, "output=run", "train.steps=2", "data.workers=1"],
        "resume": [*TRAIN, "output=run", "train.steps=6"],  # far enough to delete the checkpoint that it read
        **{way: [*PREDICT, *settings, "--output", way] for way, settings in WAYS.items()},
        "again": [*PREDICT, "--output", "whole"],
        "ranks": [*TRAIN, "output=ranks", "--devices", "2"],
    }
    command = [sys.executable, "-c", PROGRAM, json.dumps(list(commands.values()))]
    result = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    codes = dict(zip(commands, json.loads((folder / "codes.json").read_text()), strict=True))
    return folder, codes, " ".join((result.stdout + result.stderr).split())


def first_losses(run):
    first = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    return {name: value for name, value in first.items() if name.endswith("loss")}


def test_the_commands_work_elsewhere_and_give_the_same_results(elsewhere, monkeypatch):
    folder, codes, printed = elsewhere
    monkeypatch.chdir(folder)
    assert {name: code for name, code in codes.items() if code} == {"ranks": 2}, printed
    assert "`--devices` needs Linux" in printed and "Traceback" not in printed
    assert "Training from step 2 to step 6" in printed
    assert printed.count("was installed without its kernels") == 1

    upsnet.train(TRAIN[2], [*TRAIN[3:], "output=here", "train.steps=2", "train.final_eval=false"])
    wanted = first_losses(folder / "here")
    assert len(wanted) > 5 and first_losses(folder / "run") == pytest.approx(wanted, rel=1e-4)
    for way, settings in WAYS.items():
        assert main([*PREDICT, *settings, "--output", f"{way}-here"]) == 0
        found, wanted = (
            np.stack([Image.open(path) for path in sorted((folder / name / "panoptic").glob("*.png"))])
            for name in (way, f"{way}-here")
        )
        assert len(np.unique(wanted)) > 3
        assert (found != wanted).mean() < 1e-3  # rounding decides near ties


def test_the_watcher_ends_a_hung_process_elsewhere():
    note = {"patience": 0.1, "if_late": "It hangs.", "if_dead": "It died.", "log_file": None}
    with subprocess.Popen(["sleep", "60"]) as hung:
        command = [sys.executable, watcher.__file__, str(hung.pid)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=environment()) as watching:
            os.write(watching.stdin.fileno(), json.dumps(note).encode() + b"\n")
            assert watching.stderr.read() == b"error: It hangs.\n"
        assert hung.wait() == -signal.SIGTERM


def test_a_deployment_serves_elsewhere():
    pytest.importorskip("fastapi")
    pytest.importorskip("onnxruntime")
    program = f"import sys; sys.modules.update(dict.fromkeys({NOT_DEPLOYED})); {MAIN}"
    command = [sys.executable, "-c", program, "serve", "--weights", str(ROOT / "tests/release/0.2.0/model.onnx")]
    assert served(command, ROOT / "tests/release/0.1.0/scenes/val/val_00000.jpg", env=environment())["segments"]


def test_a_command_that_needs_torch_says_what_to_install():
    program = f"import sys; sys.modules['torch'] = None; {MAIN}"
    result = subprocess.run([sys.executable, "-c", program, *TRAIN], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2 and "This needs `torch`" in result.stderr and "pip install ." in result.stderr
