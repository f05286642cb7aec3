"""Have a release write the files that every later one must open: `python make_fixtures.py FOLDER`.

Run it with that release on `PYTHONPATH`. It wrote `0.1.0/` with commit bf52784, whose internals it uses. The files are
never made again; a later release adds a folder of its own.
"""

import inspect
import json
import logging
import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from upsnet.compat.resnet import RULES
from upsnet.model.backbone import ResNet

import upsnet
from upsnet import cli
from upsnet.config import Config, load_config
from upsnet.config.loading import flatten
from upsnet.data.scenes import write_scenes

FINISHED = """\
output: finished
data: {root: scenes, sizes: [64], max_size: 96, workers: 0}
model:
  head_norm: group
  backbone: {depth: 50, width: 4, weights: null, norm: group, frozen_stages: 0}
  fpn: {channels: 16}
  rpn: {anchor_sizes: [16, 24, 48, 96, 192], sampled_anchors: 64, train_proposals: 48, test_proposals: 48}
  box_head: {width: 16, sampled_rois: 24, foreground_share: 0.5}
  mask_head: {channels: 8, layers: 1, max_rois: 4}
  semantic_head: {channels: [8], loss_weight: 1}
train: {steps: 300, batch_size: 2, images_per_pass: 2, optimizer: muon, lr: 1e-2, backbone_lr_factor: 0.5,
        schedule: cosine, warmup_steps: 10, clip_norm: 10, log_every: 50, keep_checkpoints: 1}
test: {size: 64, max_size: 96, max_instances: 10, stuff_area_limit: 16}
"""
# The paper's recipe in small: bottlenecks with frozen norms, deformable layers and SGD.
STOPPED = """\
output: stopped
data: {root: scenes, sizes: [56, 64], max_size: 96, workers: 0}
model:
  backbone: {depth: 50, width: 2, weights: resnet.safetensors, deformable_from: 5}
  fpn: {channels: 8}
  rpn: {anchor_sizes: auto, sampled_anchors: 32, train_proposals: 16, test_proposals: 16}
  box_head: {width: 8, sampled_rois: 16}
  mask_head: {channels: 4, layers: 1}
  semantic_head: {channels: [4]}
train: {steps: 8, batch_size: 2, lr: 2e-3, decay_steps: [7], warmup_steps: 2, log_every: 4, final_eval: false}
test: {size: 64, max_size: 96, max_instances: 10, stuff_area_limit: 16}
"""
LONGER = ["train.steps=303", "train.schedule=poly", "train.final_eval=false"]


def run(*arguments, code=0):
    assert cli.main(arguments) == code, arguments


def write_resnet(path):
    """A random ResNet-50 of width 2, with torchvision's tensor names."""
    torch.manual_seed(0)
    state = {}
    for name, tensor in ResNet(load_config("stopped.yaml").model.backbone).state_dict().items():
        if ".offset." not in name:
            if ".norm." in name:
                tensor = tensor * (0.2 if "convs.2.norm.weight" in name else 1) + 0.1 * torch.rand_like(tensor)
            for pattern, replacement in RULES:
                name = re.sub(pattern, replacement, name)
            state[name] = tensor.contiguous()
    save_file(state, path)


class StopAfterFirstLine(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("step 4 "):
            Path("stopped/STOP").touch()


def record_continuation(folder, *arguments):
    """Train on in a copy of the working folder, and keep the log and a sample of each tensor's change."""
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(shutil.copytree(home, Path(scratch) / "copy"))
        before = load_file(max(Path(folder, "checkpoints").glob("step-*")))
        run("train", "--cfg", f"{folder}.yaml", *arguments)
        after = load_file(f"{folder}/model.safetensors")
        changes = np.concatenate([(after[n] - before[f"model.{n}"]).flatten()[:16].numpy() for n in sorted(after)])
        np.savez_compressed(home / f"expected/{folder}-changes.npz", names=sorted(after), changes=changes)
        shutil.copy(f"{folder}/metrics.jsonl", home / f"expected/{folder}-metrics.jsonl")
        os.chdir(home)


def record_predictions():
    found = {}
    for case, overrides in {"plain": [], "augmented": ["test.flip=true", "test.extra_sizes=[80]"]}.items():
        segment = upsnet.load("finished/model.safetensors", "cpu", overrides)
        predictions = {path.name: segment(path) for path in sorted(Path("scenes/val").iterdir())}
        np.savez_compressed(f"expected/ids-{case}.npz", **{name: each.ids for name, each in predictions.items()})
        found[case] = {name: [vars(segment) for segment in each.segments] for name, each in predictions.items()}
    Path("expected/segments.json").write_text(json.dumps(found))


def record_surface():
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [[p.name, p.kind.name, *([] if p.default is p.empty else [p.default])] for p in listed]

    def settings(config):
        return dict(flatten(config.model_dump(mode="json")))

    functions = {"upsnet.load": upsnet.load}
    functions |= {f"upsnet.nms.{name}": getattr(upsnet.nms, name) for name in ("nms", "gpu_nms", "cpu_nms")}
    functions |= {f"upsnet.operators.{n}": getattr(upsnet.operators, n) for n in ("pyramid_proposal", "deform_conv2d")}
    experiments = sorted((Path(upsnet.__file__).parents[1] / "experiments").glob("*.yaml"))
    surface = {
        "functions": {name: parameters(function) for name, function in functions.items()},
        "commands": {
            name: [flag for action in parser._actions for flag in action.option_strings]
            for name, parser in cli._parsers()[1].items()
        },
        "defaults": settings(Config()),
        "experiments": {path.stem: settings(load_config(path.stem)) for path in experiments},
    }
    Path("expected/surface.json").write_text(json.dumps(surface))


def make():
    Path("expected").mkdir()
    write_scenes(Path("scenes"), train=12, val=4, size=64, objects=(2, 3))
    Path("finished.yaml").write_text(FINISHED)
    Path("stopped.yaml").write_text(STOPPED)
    write_resnet("resnet.safetensors")

    logging.getLogger("upsnet.training.logs").addHandler(stopper := StopAfterFirstLine())
    run("train", "--cfg", "stopped.yaml")
    logging.getLogger("upsnet.training.logs").removeHandler(stopper)
    record_continuation("stopped")

    diverging = ["output=diverged", "train.lr=1e30", "train.max_bad_steps=1", "train.max_rollbacks=0"]
    run("train", "--cfg", "stopped.yaml", *diverging, code=3)

    run("train", "--cfg", "finished.yaml")
    record_continuation("finished", *LONGER)
    run("predict", "--weights", "finished/model.safetensors", "--output", "predicted", "scenes/val")
    record_predictions()
    record_surface()


def main(destination):
    socket.gethostname = lambda: "host"  # TensorBoard puts it in its files' names
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch).resolve() / "work"
        work.mkdir()
        os.environ["UPSNET_CACHE"] = f"{scratch}/cache"
        os.chdir(work)
        make()
        for path in work.rglob("*"):
            if path.suffix in (".json", ".jsonl", ".log", ".yaml", ".html"):
                path.write_bytes(path.read_bytes().replace(bytes(work), b"/moved"))
        shutil.copytree(work, destination)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
