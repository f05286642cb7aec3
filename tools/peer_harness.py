"""What the peers' training scripts share: the samples, the optimisers, a timed loop, and COCO panoptic output.

A peer may run in an environment of its own, so nothing here imports upsnet. Each peer is offered what our own recipes
have: crops, more draws of images with rare classes, Muon in float32, and an allocator that keeps freed memory.
"""

import argparse
import ctypes
import json
import platform
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's
WARMUP = 0.04  # as a fraction of the time


class Sample(NamedTuple):
    pixels: Tensor  # uint8 [3, H, W]
    masks: Tensor  # bool [S, H, W], of the segments that are in view and are not crowds
    categories: list[int]  # their ids


class Prediction(NamedTuple):
    ids: Tensor  # [H, W], with 0 for void
    categories: dict[int, int]  # the category id of each segment id


def common_parser(description: str | None, data_help: str) -> argparse.ArgumentParser:
    """The options of every peer. Each sets its own defaults for those that have none here."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help=data_help)
    add("--output", type=Path, required=True, help="a new folder for the results")
    add("--minutes", type=float, default=10, help="of training; start-up and prediction are extra")
    add("--threads", type=int, default=1)
    add("--seed", type=int, default=0)
    add("--batch-size", type=int, default=2)
    add("--thresholds", type=float, nargs="+", help="score thresholds; each gets its own results")
    add("--limit", type=int, help="predict only so many images")
    return parser


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options of a peer that trains in this file's loop."""
    parser = common_parser(description, "holds train/, val/ and annotations/panoptic_{train,val}{.json,/}")
    add = parser.add_argument
    add("--size", type=int, help="shorter side of the images, in pixels; training varies it by a fifth")
    add("--crop", type=int, help="side of the training crops, or 0 for whole images")
    add("--repeat-threshold", type=float, default=0.8, help="classes in a smaller fraction of images are drawn more")
    add("--frozen-stages", type=int, choices=range(6), default=5, help="1 is the stem, and 5 the whole backbone")
    add("--optimizer", choices=["adamw", "muon"], default="muon")
    add("--lr", type=float, help="peak learning rate")
    add("--backbone-lr-factor", type=float, default=0.1)
    return parser


def set_up(options: argparse.Namespace) -> None:
    options.output.mkdir(parents=True)  # now, so that a folder in use does not cost the training
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    if platform.libc_ver()[0] == "glibc":
        for setting, value in {-4: 0, -1: 2**31 - 1}.items():  # M_MMAP_MAX and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(setting, value)


class Split:
    def __init__(self, root: Path, name: str) -> None:
        self._labels = root / f"annotations/panoptic_{name}"
        content = json.loads(self._labels.with_suffix(".json").read_text())
        self._files = {image["id"]: root / name / image["file_name"] for image in content["images"]}
        self.annotations: list[dict[str, Any]] = content["annotations"]
        self.things = [category["id"] for category in content["categories"] if category["isthing"]]
        self.stuff = [category["id"] for category in content["categories"] if not category["isthing"]]

    def image(self, annotation: dict[str, Any]) -> Image.Image:
        return Image.open(self._files[annotation["image_id"]]).convert("RGB")

    def samples(self, options: argparse.Namespace) -> Iterator[Sample]:
        """Augmented samples without end, in epochs with the repeat factors of LVIS."""
        rng = random.Random(options.seed)
        classes = [{segment["category_id"] for segment in each["segments_info"]} for each in self.annotations]
        images = Counter(category for present in classes for category in present)
        rarest = [min((images[category] for category in present), default=len(classes)) for present in classes]
        factors = [max(1, options.repeat_threshold * len(classes) / count) ** 0.5 for count in rarest]
        while True:
            epoch = [index for index, factor in enumerate(factors) for _ in range(int(factor + rng.random()))]
            for index in rng.sample(epoch, len(epoch)):
                yield self._augmented(self.annotations[index], options, rng)

    def _augmented(self, annotation: dict[str, Any], options: argparse.Namespace, rng: random.Random) -> Sample:
        image, labels = self.image(annotation), Image.open(self._labels / annotation["file_name"]).convert("RGB")
        side = options.size * rng.uniform(0.8, 1.2)
        both = torch.cat([_resized(image, side), _resized(labels, side, Image.Resampling.NEAREST)])
        for axis in (1, 2):
            length = min(options.crop or both.shape[axis], both.shape[axis])
            both = both.narrow(axis, rng.randint(0, both.shape[axis] - length), length)
        pixels, colours = (both.flip(2) if rng.random() < 0.5 else both).split(3)
        red, green, blue = colours.int()
        ids = red | green << 8 | blue << 16
        in_view = set(ids.unique().tolist())
        segments = [each for each in annotation["segments_info"] if each["id"] in in_view and not each.get("iscrowd")]
        masks = ids == torch.tensor([segment["id"] for segment in segments], dtype=torch.int32).view(-1, 1, 1)
        return Sample(pixels, masks, [segment["category_id"] for segment in segments])


def _resized(image: Image.Image, side: float, resampling: Image.Resampling = Image.Resampling.BILINEAR) -> Tensor:
    """uint8 [3, H, W], with this shorter side."""
    width, height = (round(length * side / min(image.size)) for length in image.size)
    return torch.from_numpy(np.array(image.resize((width, height), resampling))).permute(2, 0, 1)


class Muon:
    """Muon as upsnet's optimizer has it. Torch's own takes no kernels, and its bfloat16 is slow on a CPU."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._momenta = {parameter: torch.zeros_like(parameter) for parameter in parameters}

    @torch.no_grad()
    def step(self, lr: float, weight_decay: float) -> None:
        for parameter, momentum in self._momenta.items():
            if parameter.grad is not None:
                matrix = parameter.grad.lerp(momentum.lerp_(parameter.grad, 0.1), 0.9).flatten(1)
                update = self._orthogonal(matrix) if len(matrix) <= matrix.shape[1] else self._orthogonal(matrix.T).T
                parameter.mul_(1 - lr * weight_decay)
                parameter.sub_(update.reshape(parameter.shape), alpha=lr * 0.2 * max(matrix.shape) ** 0.5)

    @staticmethod
    def _orthogonal(wide: Tensor) -> Tensor:
        wide = wide / wide.norm().clamp(min=1e-12)
        gram, product = wide @ wide.T, torch.eye(len(wide))
        for _ in range(5):
            step = 3.4445 * torch.eye(len(wide)) - 4.775 * gram + 2.0315 * gram @ gram
            product, gram = step @ product, step @ gram @ step
        return product @ wide


def train(
    options: argparse.Namespace,
    split: Split,
    loss_of: Callable[[list[Sample]], Tensor],
    model: nn.Module,
    *,
    backbone: nn.Module,
    output_layers: Sequence[nn.Module],
    clip_norm: float,
) -> None:
    """Train for `options.minutes`, at a rate that falls to zero. Muon takes the hidden layers above the backbone."""
    pretrained, outputs = set(backbone.parameters()), set(nn.ModuleList(output_layers).parameters())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    matrices = {parameter for parameter in trained if parameter.ndim > 1} - tables
    hidden = matrices - pretrained - outputs if options.optimizer == "muon" else set()
    groups = [
        {
            "params": [parameter],
            "factor": options.backbone_lr_factor if parameter in pretrained else 1,
            "weight_decay": 0.05 * (parameter in matrices),
        }
        for parameter in trained
        if parameter not in hidden
    ]
    adamw, muon = torch.optim.AdamW(groups, fused=True), Muon(hidden)
    samples, started, losses = split.samples(options), time.monotonic(), []
    while (done := (time.monotonic() - started) / (60 * options.minutes)) < 1:
        lr = options.lr * min(1, 0.1 + done / WARMUP) * (1 - done) ** 0.9
        for group in adamw.param_groups:
            group["lr"] = lr * group["factor"]
        loss = loss_of([next(samples) for _ in range(options.batch_size)])
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trained, clip_norm, error_if_nonfinite=True)
        adamw.step()
        muon.step(lr, 0.05)
        losses.append(loss.item())
        if len(losses) % 20 == 0:
            print(f"step {len(losses)}, {done:.0%} of the time, loss {np.mean(losses[-20:]):.3f}", flush=True)
    print(f"Trained for {len(losses)} steps, with {time.process_time():.0f} s of CPU time since the start.")


@torch.no_grad()
def write_predictions(
    options: argparse.Namespace, predict: Callable[[Tensor, tuple[int, int]], list[Prediction]]
) -> None:
    """`predict` takes uint8 [3, h, w] pixels and an output (height, width), and gives a result for each threshold."""
    split = Split(options.data, "val")
    results: dict[Path, list[dict[str, Any]]] = {options.output / f"val-{each}": [] for each in options.thresholds}
    for annotation in split.annotations[: options.limit]:
        image = split.image(annotation)
        predictions = predict(_resized(image, options.size), (image.height, image.width))
        for (folder, entries), (ids, categories) in zip(results.items(), predictions, strict=True):
            (file := folder / annotation["file_name"]).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(torch.stack([ids, ids >> 8, ids >> 16], 2).byte().numpy()).save(file)
            segments = [{"id": each, "category_id": categories[each]} for each in ids.unique().tolist() if each]
            entries.append(annotation | {"segments_info": segments})
    for folder, entries in results.items():
        Path(f"{folder}.json").write_text(json.dumps({"annotations": entries}))
        print(f"Wrote {folder}.json")
