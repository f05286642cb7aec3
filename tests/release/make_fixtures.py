"""Have a release write the files that every later one must open: `python make_fixtures.py FOLDER`.

Run it with a checkout of that release on `PYTHONPATH`. It wrote `0.2.0/` with commit e0f1222. The files are never made
again: a later release adapts this script and adds a folder of its own. All share the inputs in `0.1.0/`.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

import upsnet
from upsnet import cli
from upsnet.config import Config
from upsnet.config.loading import flatten

CHECKOUT = Path(upsnet.__file__).parents[1]
INPUTS = Path(__file__).resolve().parent / "0.1.0"
# The recipe `small`, shrunk.
FINISHED = """\
format_version: 1
output: finished
data: {root: scenes, sizes: [64], max_size: 96, scale_jitter: 1.1, quarter_turns: auto, color: 0.1, workers: 0}
model:
  head_norm: group
  class_agnostic: true
  detection_losses: balanced
  backbone: {depth: 18, width: 4, weights: null, norm: group, frozen_stages: 0}
  fpn: {channels: 16, hidden_channels: 16, upsampling: bilinear}
  rpn: {anchor_sizes: auto, sampled_anchors: 64, train_proposals: 48, test_proposals: 48}
  box_head: {width: 16, layer_norm: true, passes: 2, sampled_rois: 24, foreground_share: 0.5}
  mask_head: {channels: 8, layers: 1, max_rois: 4}
  semantic_head: {channels: [8], loss_weight: 1, dice_weight: 1}
train: {steps: 300, batch_size: 2, images_per_pass: 2, sample_reuse: 2, optimizer: muon, lr: 1e-2,
        backbone_lr_factor: 0.5, schedule: cosine, warmup_steps: 10, clip_norm: 10, log_every: 50, keep_checkpoints: 1}
test: {size: 64, max_size: 96, max_instances: 10, stuff_area_limit: 16, smooth_outlines: auto}
tune: {score_threshold: true, stuff_area_limit: true}
"""
# A frozen backbone, crops, and a validation split that is held out.
STOPPED = """\
output: stopped
data: {root: scenes, val_split: holdout, holdout: 0.25, sizes: [64], max_size: 96, crop: [48, 48], workers: 0}
model:
  backbone: {depth: 50, width: 2, weights: resnet.safetensors, frozen_stages: 5}
  fpn: {channels: 8}
  rpn: {anchor_sizes: auto, sampled_anchors: 32, train_proposals: 16, test_proposals: 16}
  box_head: {width: 8, sampled_rois: 16}
  mask_head: {channels: 4, layers: 1}
  semantic_head: {channels: [4]}
train: {steps: 8, batch_size: 2, sample_reuse: auto, optimizer: adamw, lr: 2e-3, schedule: poly, warmup_steps: 2,
        log_every: 4, validate_every: 4, final_eval: false}
test: {size: 64, max_size: 96, max_instances: 10, stuff_area_limit: 16}
"""
MODEL = "finished/model.safetensors"
CASES = {
    "plain": (MODEL, []),
    "augmented": (MODEL, ["test.flip=true", "test.extra_sizes=[80]"]),
    "tiled": (MODEL, ["test.scale=1.25", "test.tile=64"]),
    "best": ("finished/best.safetensors", []),
    "onnx": ("model.onnx", []),
}
FUNCTIONS = (
    *("upsnet.load", "upsnet.train", "upsnet.evaluate", "upsnet.nms.nms", "upsnet.nms.gpu_nms", "upsnet.nms.cpu_nms"),
    *("upsnet.operators.pyramid_proposal", "upsnet.operators.deform_conv2d", "upsnet.model.register_backbone"),
    *("upsnet.data.formats.register_format", "upsnet.inference.writers.register_writer"),
    "upsnet.data.scenes.write_scenes",
)


def run(*arguments, code=0):
    assert cli.main(arguments) == code, arguments


class StopBetweenLogLines:
    def on_step(self, step, metrics):
        if step == 4:
            Path("stopped/STOP").touch()


def record_predictions():
    found = {}
    for case, (weights, overrides) in CASES.items():
        segment = upsnet.load(weights, "cpu", overrides)
        predictions = {path.name: segment(path) for path in sorted(Path("scenes/val").iterdir())}
        np.savez_compressed(f"expected/ids-{case}.npz", **{name: each.ids for name, each in predictions.items()})
        found[case] = {name: json.loads(each.to_json(None))["segments"] for name, each in predictions.items()}
    Path("expected/segments.json").write_text(json.dumps(found))


def record_surface():
    """Record the names that the README, the user docs and the examples show."""
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("examples/*.*")]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    imports = re.findall(r"from (upsnet[\w.]*) import ([\w, ]+)", text)
    shown_flags = {"-h", "--help", *re.findall(r"--[\w-]+", text)}

    def parameters(function):
        listed = signature(function).parameters.values()
        return [[p.name, p.kind.name, *([] if p.default is p.empty else [p.default])] for p in listed]

    surface = {
        "imports": sorted({f"{module}.{name.strip()}" for module, names in imports for name in names.split(",")}),
        "functions": {name: parameters(resolve_name(name)) for name in FUNCTIONS},
        "commands": {
            name: [flag for action in parser._actions for flag in action.option_strings if flag in shown_flags]
            for name, parser in cli._parsers()[1].items()
        },
        "defaults": dict(flatten(Config().model_dump(mode="json"))),
        "experiments": sorted(path.stem for path in CHECKOUT.glob("experiments/*.yaml")),
    }
    Path("expected/surface.json").write_text(json.dumps(surface))


def make():
    Path("expected").mkdir()
    Path("finished.yaml").write_text(FINISHED)
    Path("stopped.yaml").write_text(STOPPED)
    record_surface()
    assert not upsnet.train("stopped.yaml", callbacks=[StopBetweenLogLines()]).finished
    diverging = ["output=diverged", "train.lr=1e30", "train.max_bad_steps=1", "train.max_rollbacks=0"]
    run("train", "--cfg", "stopped.yaml", *diverging, code=3)
    run("train", "--cfg", "finished.yaml")
    min(Path("finished/checkpoints").iterdir()).unlink()  # kept for a rollback, and large
    run("export", "--weights", MODEL, "--output", "model.onnx")
    run("predict", "--weights", MODEL, "--output", "predicted", "--format", "coco,csv", "scenes/val")
    record_predictions()


def main(destination):
    # Records with checksums hold absolute paths, so the work is done in a folder whose name says nothing.
    work = Path(tempfile.gettempdir(), "upsnet-release")
    work.mkdir()
    os.chdir(work)
    os.environ["UPSNET_CACHE"] = str(work / "cache")
    shutil.copytree(INPUTS / "scenes", "scenes")
    shutil.copy(INPUTS / "resnet.safetensors", work)
    make()
    shutil.copytree(work, destination, ignore=shutil.ignore_patterns("cache", "scenes", "resnet.safetensors"))
    shutil.rmtree(work)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
