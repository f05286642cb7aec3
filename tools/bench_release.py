"""Time `r50_coco` against an earlier release, with the commands that a user runs, on the GPU if there is one.

    python tools/bench_release.py data.root=COCO_ROOT [key=value ...]

step        `upsnet train`, one image a step: the median of the steps after the first third
Mask R-CNN  the same for torchvision's, on one generated image. It has no loader, semantic head or panoptic head.
evaluation  `upsnet eval` from start to end, on the weights that the baseline has just trained. They find next to
            nothing, so the score thresholds are 0, and every image gets its fill of instances.

Paths in the settings must be absolute. A GPU trains in bfloat16.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE, STDOUT

import torch
import torchvision
from baseline import ROOT, baseline_folder  # beside this file

from upsnet.config import load_config
from upsnet.model.precision import in_precision, with_tf32

OBJECTS = 7  # in the generated image; COCO's average
EVERY_INSTANCE = ["test.score_threshold=0", "test.ap_score_threshold=0"]
QUIET = ["train.batch_size=1", "train.log_every=1", "train.validate_every=null", "train.final_eval=false"]


def upsnet(checkout: Path, *arguments: object) -> list[tuple[float, str]]:
    """The lines that a command prints and then its end, each with the seconds since its start."""
    command, started = [sys.executable, "-m", "upsnet", *map(str, arguments)], time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(checkout), "COLUMNS": "1000", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, cwd=checkout, env=environment, stdout=PIPE, stderr=STDOUT, text=True) as job:
        lines = [(time.perf_counter() - started, line) for line in job.stdout or ()]
    if job.returncode:
        sys.exit(f"{''.join(line for _, line in lines)}`upsnet {arguments[0]}` failed in {checkout}.")
    return [*lines, (time.perf_counter() - started, "")]


def settled(seconds: Sequence[float]) -> float:
    return statistics.median(seconds[max(1, len(seconds) // 3) :])


def step_seconds(checkout: Path, run: Path, settings: Sequence[str]) -> float:
    lines = upsnet(checkout, "train", "--cfg", "r50_coco", *settings, f"output={run}")
    ends = [0.0, *(seconds for seconds, line in lines if "images/s" in line)]
    return settled([end - start for start, end in pairwise(ends)])


def mask_rcnn_seconds(side: int, steps: int, precision: str, device: torch.device) -> float:
    """With frozen norms and frozen early stages, as its pretrained form and ours have."""
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    for name, scale in backbone.named_buffers():
        if name.endswith("bn3.weight"):
            scale.zero_()  # random blocks would otherwise overflow
    model = detection.MaskRCNN(backbone, 81, min_size=side, box_batch_size_per_image=min(512, side))
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1e-7, 0.9, fused=True)
    corners = side / 2 * torch.rand(OBJECTS, 2)
    boxes = torch.cat([corners, corners + side / 8 + side / 3 * torch.rand(OBJECTS, 2)], 1)
    target = {"boxes": boxes, "labels": torch.arange(OBJECTS) + 1, "masks": torch.ones(OBJECTS, side, side).byte()}
    image, seconds = torch.rand(3, side, side), []
    for _ in range(steps):
        started = time.perf_counter()
        with with_tf32(True, device):
            with in_precision(precision, device):
                losses = model([image.to(device)], [{key: each.to(device) for key, each in target.items()}])
            loss = torch.stack([each.float() for each in losses.values()]).sum()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device, as our guard does
        seconds.append(time.perf_counter() - started)
    return settled(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--baseline", default="bf52784", help="a commit, or a built checkout")
    parser.add_argument("--steps", type=int, help="30 on a GPU, and 9 on a CPU")
    parser.add_argument("--mask-rcnn", action="store_true", help="time it too; it is fair on square images alone")
    args = parser.parse_intermixed_args()
    on_gpu = torch.cuda.is_available()
    device, steps = torch.device("cuda" if on_gpu else "cpu"), args.steps or (30 if on_gpu else 9)
    precision = "float32" if not on_gpu else "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16"
    if on_gpu:  # the baseline is built for this card alone
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability()))
    settings = [*args.settings, *QUIET, f"train.steps={steps}", f"train.precision={precision}"]
    sides = {"baseline": baseline_folder(args.baseline), "ours": ROOT}

    def row(title: str, theirs: float, ours: float) -> None:
        print(f"| {title} | {theirs:.3g} | {ours:.3g} | {ours / theirs:.2f} |", flush=True)

    hardware = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"| {hardware} | Theirs, s | Ours, s | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        theirs, ours = (step_seconds(checkout, Path(folder, name), settings) for name, checkout in sides.items())
        row(f"Step in {precision}, against {Path(args.baseline).name}", theirs, ours)
        if args.mask_rcnn:
            side = load_config("r50_coco", args.settings).data.sizes[0]
            row("The same against torchvision's Mask R-CNN", mask_rcnn_seconds(side, steps, precision, device), ours)
        weights = Path(folder, "baseline/model.safetensors")
        theirs, ours = (
            upsnet(checkout, "eval", "--weights", weights, *EVERY_INSTANCE, f"output={folder}/scores-{name}")[-1][0]
            for name, checkout in sides.items()
        )
        row(f"Evaluation, against {Path(args.baseline).name}", theirs, ours)


if __name__ == "__main__":
    main()
