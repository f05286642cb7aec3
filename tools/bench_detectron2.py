"""Time `r50_coco` against Detectron2's Panoptic FPN R50 on one 800x1333 image, on the GPU if there is one.

    python tools/bench_detectron2.py --peer DETECTRON2_ENV/bin/python --data COCO_ROOT

Each side runs alone in a process of its own, from the same ImageNet weights. Both compute their proposals, and then
train on the same fixed ones, so that their mask heads see equally many foreground RoIs. The peer's environment runs
this file too, so each side imports its own library inside its function.

Each process is as its users have it: `upsnet train` tells the C allocator to keep freed memory, and inference and
Detectron2 do not. Both sides compute in float32.
"""

import argparse
import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from host_waits import host_waits  # beside this file; Detectron2 installs a `tools` package of its own

SIZE = (800, 1333)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RATE = 1e-7  # a real update that leaves the work of each step the same
ROWS = {
    "step": "Training step, s",
    "memory": "Peak memory in training, GB",
    "waits": "Waits for the host in a pass",
    "foreground": "Foreground RoIs",
    "inference": "Inference, s",
    "detections": "Detections",
}


class Side(NamedTuple):
    train_pass: Callable[[], None]
    update: Callable[[], None]
    infer: Callable[[], None]
    seen: dict[str, int]  # how many foreground RoIs and detections there were


def make_case(root: str, foreground: int) -> dict[str, Any]:
    """A real image with about as many objects as COCO's average, proposals, and the ImageNet weights."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from upsnet.config import load_config
    from upsnet.data.dataset.samples import TrainingSamples
    from upsnet.data.opening import open_training
    from upsnet.operators.boxes import iou

    config = load_config("r50_coco", [f"data.root={root}"])
    split, _ = open_training(config.data)
    samples = TrainingSamples(split, config.data, seed=0)
    sample = min((samples.draw(i)[0] for i in range(min(len(split), 20))), key=lambda s: abs(len(s.target.boxes) - 7))

    def stretched(pixels: torch.Tensor, mode: str) -> torch.Tensor:
        return torch.nn.functional.interpolate(pixels[None].float(), SIZE, mode=mode)[0].to(pixels.dtype)

    height, width = sample.target.ids.shape
    boxes = sample.target.boxes * torch.tensor([SIZE[1] / width, SIZE[0] / height] * 2)
    torch.manual_seed(0)
    near = boxes[torch.arange(foreground - len(boxes)) % len(boxes)] + torch.rand(foreground - len(boxes), 4) / 2
    corners = torch.rand(4000, 2) * torch.tensor([SIZE[1] - 300, SIZE[0] - 300])
    far = torch.cat([corners, corners + 16 + 284 * torch.rand(4000, 2)], dim=1)
    return {
        "image": stretched(sample.image.permute(2, 0, 1), "bilinear").contiguous(),
        "ids": stretched(sample.target.ids[None], "nearest-exact")[0],
        "classes": sample.target.classes,
        "boxes": boxes,
        "proposals": torch.cat([near, far[iou(boxes, far).amax(0) < 0.4]])[:2000],
        "stuff": split.categories.num_stuff,
        "things": split.categories.num_things,
        "imagenet": load_file(hf_hub_download(str(config.model.backbone.weights), "model.safetensors")),
    }


def upsnet_side(case: dict[str, Any]) -> Side:
    from upsnet.config import load_config
    from upsnet.model.upsnet.network import UPSNet
    from upsnet.structures.batch import Batch, Images, Sample, Target
    from upsnet.structures.categories import Categories, Category
    from upsnet.training.optimizer import Optimizer, trainable
    from upsnet.weights.initial import initialise

    config, seen = load_config("r50_coco", ["test.score_threshold=0"]), {}
    categories = [Category(i, str(i), i >= case["stuff"]) for i in range(case["stuff"] + case["things"])]
    model: Any = UPSNet(config.model, Categories(tuple(categories)))
    initialise(model, config)
    parameters = trainable(model.to(DEVICE))
    optimizer = Optimizer(parameters, model.parameter_groups(), config.train)
    image = case["image"].permute(1, 2, 0).contiguous()
    batch = Batch.collate(
        [Sample(image, Target(case["ids"], case["classes"], case["boxes"], torch.zeros(0, 4), 0), "")]
    )
    fixed, sample = case["proposals"][None].to(DEVICE), model.box_head.sample

    def sample_fixed(proposals: Any, *rest: Any) -> Any:
        counts = torch.full_like(proposals.counts, fixed.shape[1])
        return sample(proposals._replace(boxes=fixed, counts=counts), *rest)

    def count_masks(module: Any, inputs: Any) -> None:
        seen["foreground" if model.training else "detections"] = len(inputs[1][0].boxes)

    def update() -> None:
        optimizer.update({name: parameter.grad for name, parameter in parameters.items()}, RATE)  # type: ignore[misc]
        model.zero_grad()

    @torch.no_grad()
    def predict() -> Any:
        return model.fuse(model.eval()(*Images.stack([image.to(DEVICE)]), config.test), config.test, [SIZE])

    model.box_head.sample = sample_fixed
    model.mask_head.register_forward_pre_hook(count_masks)
    return Side(
        lambda: torch.stack([*model.losses(batch.to(DEVICE)).terms.values()]).sum().backward(),
        update,
        predict,
        seen,
    )


def detectron2_side(case: dict[str, Any]) -> Side:
    from detectron2 import model_zoo
    from detectron2.modeling import build_model
    from detectron2.solver import build_optimizer
    from detectron2.structures import BitMasks, Boxes, Instances
    from detectron2.utils.events import EventStorage

    config, seen = model_zoo.get_config("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml"), {}
    config.SOLVER.BASE_LR = RATE
    options = config.MODEL
    options.DEVICE, options.RESNETS.STRIDE_IN_1X1 = DEVICE.type, False
    options.PIXEL_MEAN, options.PIXEL_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    options.ROI_HEADS.NUM_CLASSES, options.SEM_SEG_HEAD.NUM_CLASSES = case["things"], case["stuff"] + 1
    options.ROI_HEADS.SCORE_THRESH_TEST = options.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH = 0.0
    model = build_model(config)

    def imagenet_name(name: str) -> str:
        name = re.sub(r"^res(\d)", lambda stage: f"layer{int(stage[1]) - 1}", name.removeprefix("stem."))
        name = re.sub(r"conv(\d)\.norm", r"bn\1", name)
        return name.replace("shortcut.norm", "downsample.1").replace("shortcut", "downsample.0")

    resnet = model.backbone.bottom_up
    resnet.load_state_dict({name: case["imagenet"][imagenet_name(name)] for name in resnet.state_dict()})
    optimizer = build_optimizer(config, model)
    objects, labels = torch.arange(1, len(case["boxes"]) + 1), case["classes"][case["ids"].long()]
    instances = Instances(SIZE, gt_boxes=Boxes(case["boxes"]), gt_classes=case["classes"][objects] - case["stuff"])
    instances.gt_masks = BitMasks(case["ids"] == objects[:, None, None])
    semantic = torch.where(labels < 0, 255, torch.where(labels < case["stuff"], labels + 1, 0))
    boxes = case["proposals"]
    fixed = Instances(SIZE, proposal_boxes=Boxes(boxes), objectness_logits=torch.zeros(len(boxes))).to(DEVICE)

    def count_masks(module: Any, inputs: Any) -> None:
        seen["foreground" if model.training else "detections"] = len(inputs[0])

    def train_pass() -> None:
        with EventStorage():
            losses = model([{"image": case["image"], "instances": instances, "sem_seg": semantic}])
        torch.stack([*losses.values()]).sum().backward()

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    model.proposal_generator.register_forward_hook(lambda rpn, _, out: ([fixed], out[1]) if rpn.training else out)
    model.roi_heads.mask_head.register_forward_pre_hook(count_masks)
    return Side(train_pass, update, torch.no_grad()(lambda: model.eval()([{"image": case["image"]}])), seen)


def median_seconds(repeats: int, *work: Callable[[], None]) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for part in work:
            part()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(side: Side, task: str, repeats: int) -> dict[str, float]:
    if task == "inference":
        side.infer()
        return {"inference": median_seconds(repeats, side.infer), **side.seen}
    with host_waits() as waits:  # also the warm-up
        side.train_pass()
    side.update()
    step = median_seconds(repeats, side.train_pass, side.update)
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    return {"step": step, "memory": memory / 1e9, "waits": waits.total(), **side.seen}


def main() -> None:
    sides = {"detectron2": detectron2_side, "upsnet": upsnet_side}
    if sys.argv[1:2] == ["--side"]:
        name, task, file, repeats = sys.argv[2:]
        if (name, task) == ("upsnet", "training"):
            from upsnet.allocator import keep_freed_memory

            keep_freed_memory()
        print(json.dumps(measure(sides[name](torch.load(file, weights_only=True, mmap=True)), task, int(repeats))))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", required=True, help="the Python of an environment with Detectron2")
    parser.add_argument("--data", required=True, help="a COCO panoptic data set")
    parser.add_argument("--foreground", type=int, default=64, choices=range(16, 129), metavar="16..128")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    theirs, ours = dict[str, float](), dict[str, float]()
    with tempfile.NamedTemporaryFile() as case:
        torch.save(make_case(arguments.data, arguments.foreground), case.name)
        for task in ("training", "inference"):
            for name, python, results in zip(sides, [arguments.peer, sys.executable], [theirs, ours], strict=True):
                command = [python, __file__, "--side", name, task, case.name, str(arguments.repeats)]
                results |= json.loads(subprocess.check_output(command).splitlines()[-1])
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"| {hardware} | Detectron2 | upsnet | Ratio |\n|---|---|---|---|")
    for key, title in ROWS.items():
        print(f"| {title} | {theirs[key]:.3g} | {ours[key]:.3g} | {ours[key] / theirs[key]:.2f} |")
    if any(ours[key] != theirs[key] for key in ("foreground", "detections")):
        sys.exit("The two sides did unequal work, so the times do not compare.")


if __name__ == "__main__":
    main()
