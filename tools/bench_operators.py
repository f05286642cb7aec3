"""`make bench-operators`: our operators against torchvision's, on the same threads, after checking that they agree."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers

from upsnet.nms import backends, nms
from upsnet.operators import Proposals, deform_conv2d, pyramid_proposal, pyramid_roi_align, upsampled_cross_entropy

HEIGHT, WIDTH = 800, 1344
STRIDES = [4, 8, 16, 32, 64]


@dataclass(frozen=True)
class Row:
    name: str
    theirs: Callable[[], Any]
    ours: Callable[[], Any]
    target: float | None  # the least speed-up on a CPU
    check: Callable[[Any, Any], None] | None  # of the two results; None for a baseline that computes something else


@dataclass(frozen=True)
class RpnOutput:
    name: str
    logits: list[Tensor]
    deltas: list[Tensor]
    shapes: Tensor

    def proposals(self, count: int, iou_threshold: float = 0.7) -> Callable[[], Proposals]:
        sizes = torch.tensor([[HEIGHT, WIDTH]], device=self.shapes.device)
        inputs = self.logits, self.deltas, self.shapes, STRIDES, sizes
        return partial(pyramid_proposal, *inputs, pre_nms=count, post_nms=count, iou_threshold=iou_threshold)


def anchors_of(shapes: Tensor, stride: int) -> Tensor:
    """[H, W, A, 4] as centre x, centre y, width, height."""
    rows, columns = ((torch.arange(-(-side // stride)).to(shapes) + 0.5) * stride for side in (HEIGHT, WIDTH))
    centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2)[:, :, None]
    return torch.cat(torch.broadcast_tensors(centres, shapes), 3)


def clustered_rpn(device: torch.device) -> RpnOutput:
    """Each anchor is scored by its overlap with the nearest of 40 objects, and moved part of the way to it."""
    objects = torch.cat(
        [torch.rand(40, 2) * torch.tensor([WIDTH, HEIGHT]), 2 ** (5 + 4 * torch.rand(40, 1)).repeat(1, 2)], 1
    )
    objects[:, 2:] *= 0.6 + 0.8 * torch.rand(40, 2)
    ratios = torch.tensor([0.5, 1, 2]).sqrt()
    shapes = torch.stack([8 * stride * torch.stack([1 / ratios, ratios], 1) for stride in STRIDES])
    logits: list[Tensor] = []
    deltas: list[Tensor] = []
    for level_shapes, stride in zip(shapes, STRIDES, strict=True):
        grid = anchors_of(level_shapes, stride)
        anchors = grid.flatten(0, 2)
        iou, nearest = torchvision.ops.box_iou(corners(anchors), corners(objects)).max(1)
        goal = objects[nearest]
        exact = torch.cat([(goal[:, :2] - anchors[:, :2]) / anchors[:, 2:], (goal[:, 2:] / anchors[:, 2:]).log()], 1)
        noisy = exact * iou[:, None] + 0.1 * torch.randn_like(exact)
        for maps, values in [(logits, 10 * iou - 5 + 0.5 * torch.randn_like(iou)), (deltas, noisy)]:
            maps.append(values.view(1, *grid.shape[:2], -1).permute(0, 3, 1, 2).to(device))
    return RpnOutput("clustered", logits, deltas, shapes.to(device))


@torch.no_grad()
def trained_rpn(path: Path, picture: Path | None, device: torch.device) -> RpnOutput:
    """Unless given a picture, the model sees a mosaic of generated scenes, each of the size that it tests at."""
    from upsnet.data.scenes import write_scenes
    from upsnet.io.images import read_image
    from upsnet.model.upsnet.network import UPSNet
    from upsnet.structures.batch import Images
    from upsnet.weights.model_file import read_model

    stored = read_model(path)
    if picture:
        pixels = torch.tensor(read_image(picture)).permute(2, 0, 1)
        pixels = F.interpolate(pixels[None], (HEIGHT, WIDTH), mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    else:
        side = stored.config.test.size
        rows, columns = -(-HEIGHT // side), -(-WIDTH // side)
        with tempfile.TemporaryDirectory() as folder:
            write_scenes(Path(folder), train=0, val=rows * columns, size=side)
            scenes = torch.stack([torch.tensor(read_image(file)) for file in sorted(Path(folder, "val").iterdir())])
        pixels = scenes.unflatten(0, (rows, columns)).transpose(1, 2).flatten(2, 3).flatten(0, 1)[:HEIGHT, :WIDTH]
    model = stored.build().to(device)
    assert isinstance(model, UPSNet)
    pyramid = model.features(*Images.stack([pixels.to(device)]))
    logits, deltas = zip(*map(model.rpn, pyramid.with_p6()), strict=True)
    return RpnOutput("trained RPN", list(logits), list(deltas), model.rpn.shapes)


def corners(boxes: Tensor) -> Tensor:
    return torchvision.ops.box_convert(boxes, "cxcywh", "xyxy")


def with_gradients(operator: Callable[..., Tensor], *tensors: Tensor, layout: torch.memory_format) -> Callable[[], Any]:
    """The forward and backward pass, with the inputs and the output's gradient in the layout that suits `operator`."""
    leaves = [tensor.detach().contiguous(memory_format=layout).requires_grad_() for tensor in tensors]
    grads: list[Tensor] = []

    def run() -> list[Tensor]:
        output = operator(*leaves)
        if not grads:
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            grads.append(torch.empty_like(output).copy_(values))
        return [output.detach(), *torch.autograd.grad(output, leaves, grads)]

    return run


channels_first = partial(with_gradients, layout=torch.contiguous_format)
channels_last = partial(with_gradients, layout=torch.channels_last)


def same_values(theirs: Sequence[Tensor], ours: Sequence[Tensor]) -> None:
    for expected, found in zip(theirs, ours, strict=True):
        tolerance = 1e-2 if found.is_cuda else 1e-4  # a GPU may multiply in TF32
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def same_proposals(theirs: tuple[list[Tensor], list[Tensor]], ours: Proposals) -> None:
    """Torchvision decodes with other rounding and ranks by a sigmoid, which may tip a few boxes."""
    expected, found = theirs[0][0], ours.boxes[0, : int(ours.counts[0])]
    close = torch.cdist(expected, found, p=torch.inf) < 0.01
    fractions = [float(close.any(side).float().mean()) for side in (0, 1)]
    assert min(fractions) >= 0.995, f"only {min(fractions):.1%} of the proposals agree"


def nms_rows(rpn: RpnOutput) -> Iterator[Row]:
    for count in (2000, 10_000):
        best, order = rpn.proposals(count, iou_threshold=1)(), torch.randperm(count)
        inputs = best.boxes[0, order], best.scores[0, order], 0.7
        theirs, ours = partial(torchvision.ops.nms, *inputs), partial(nms, *inputs)
        yield Row(f"NMS, {count:,} boxes, {rpn.name}", theirs, ours, 15, torch.testing.assert_close)


def proposal_row(rpn: RpnOutput) -> Row:
    top = {"training": 2000, "testing": 2000}
    peer = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, top, top, nms_thresh=0.7)
    anchors = [corners(anchors_of(*level).flatten(0, 2)) for level in zip(rpn.shapes, STRIDES, strict=True)]
    all_anchors, counts = torch.cat(anchors), [len(level) for level in anchors]
    logits, deltas = concat_box_prediction_layers(
        *([m.contiguous() for m in maps] for maps in (rpn.logits, rpn.deltas))
    )

    def theirs() -> Any:
        boxes = peer.box_coder.decode(deltas, [all_anchors]).view(1, -1, 4)
        return peer.filter_proposals(boxes, logits, [(HEIGHT, WIDTH)], counts)

    return Row(f"Proposals, 2,000 a level, {rpn.name}", theirs, rpn.proposals(2000), 10, same_proposals)


def roi_align_rows(rpn: RpnOutput) -> Iterator[Row]:
    boxes = rpn.proposals(2000)().boxes[0, :512]
    levels = [torch.randn(1, 256, HEIGHT // stride, WIDTH // stride, device=boxes.device) for stride in STRIDES[:4]]
    chosen = (4 + (torchvision.ops.box_area(boxes).double().sqrt() / 224).log2()).floor().clamp(2, 5) - 2
    members = [(chosen == level).nonzero()[:, 0] for level in range(4)]
    boxes, groups = boxes[torch.cat(members)], [boxes[indices] for indices in members]
    index = boxes.new_zeros(512, dtype=torch.int64)

    def crop(features: Tensor, rois: Tensor, stride: int) -> Tensor:
        return torchvision.ops.roi_align(features, [rois], 7, 1 / stride, sampling_ratio=2, aligned=True)

    ours = channels_last(lambda *maps: pyramid_roi_align(maps, boxes, index, 7), *levels)
    by_level = channels_first(lambda *maps: torch.cat(list(map(crop, maps, groups, STRIDES))), *levels)
    on_p2 = channels_first(partial(crop, rois=boxes, stride=4), levels[0])
    yield Row(f"Pyramid RoIAlign, 512 RoIs, {rpn.name}", by_level, ours, 8, same_values)
    yield Row("  against all RoIs on one level", on_p2, ours, 8, None)


def deform_rows(device: torch.device) -> Iterator[Row]:
    input, weight = torch.randn(1, 256, 100, 168, device=device), torch.randn(128, 256, 3, 3, device=device)
    offset = torch.randn(1, 18, 100, 168, device=device)
    ours = channels_last(partial(deform_conv2d, padding=1), input, offset, weight)
    theirs = channels_first(partial(torchvision.ops.deform_conv2d, padding=1), input, offset, weight)
    plain = channels_last(partial(F.conv2d, padding=1), input, weight)
    yield Row("Deformable convolution, 256 to 128 at 100x168", theirs, ours, 10, same_values)
    yield Row("  against a plain convolution", plain, ours, 1 / 1.5, None)


def cross_entropy_row(device: torch.device) -> Row:
    logits = torch.randn(1, 133, HEIGHT // 4, WIDTH // 4, device=device)
    labels = torch.randint(133, (1, HEIGHT, WIDTH), device=device)
    theirs = channels_first(
        lambda x: F.cross_entropy(F.interpolate(x, scale_factor=4, mode="bilinear"), labels), logits
    )
    ours = channels_last(lambda x: upsampled_cross_entropy(x.squeeze(0), labels[0]) / labels.numel(), logits)
    return Row("Upsampled cross-entropy, 133 classes, against torch", theirs, ours, None, same_values)


def timed(run: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start, result


def median_seconds(run: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """Of the runs in half a second, and at least three, after one to warm up. A run of over 2 s is not repeated."""
    first, result = timed(run, device)
    times = [first] if first > 2 and device.type == "cpu" else []
    while sum(times) < 2 and (len(times) < 3 or sum(times) < 0.5):
        times.append(timed(run, device)[0])
    return statistics.median(times), result


def report(row: Row, device: torch.device) -> None:
    (theirs, expected), (ours, found) = median_seconds(row.theirs, device), median_seconds(row.ours, device)
    if row.check:
        row.check(expected, found)
    verdict = ""
    if row.target and device.type == "cpu":
        verdict = f"{row.target:.2g}x {'met' if theirs / ours >= row.target else 'MISSED'}"
    print(f"{row.name:<54}{1e3 * theirs:>12.2f}{1e3 * ours:>10.2f}{theirs / ours:>9.2f}x  {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--model", type=Path, default="runs/demo/model.safetensors", help="its RPN gives the boxes")
    parser.add_argument("--picture", type=Path, help="what that RPN sees; unless given, generated scenes")
    parser.add_argument("--instruction-set", choices=backends.cpu.instruction_sets(), help="of our CPU kernels")
    parser.add_argument("--only", default="", help="time only the rows with this in their name")
    args = parser.parse_args()
    torch.manual_seed(0)
    device, instruction_set = args.device, args.instruction_set or backends.cpu.instruction_sets()[0]
    backends.cpu.use_instruction_set(instruction_set)

    rpns = [clustered_rpn(device)]
    if args.model.is_file():
        rpns.append(trained_rpn(args.model, args.picture, device))
    else:
        print(f"{args.model} is missing, so the trained RPN's rows are left out. `make demo` trains it.")
    rows = [
        *(row for rpn in rpns for row in nms_rows(rpn)),
        *map(proposal_row, rpns),
        *deform_rows(device),
        *(row for rpn in rpns for row in roi_align_rows(rpn)),
        cross_entropy_row(device),
    ]
    on_gpu = device.type == "cuda"
    where = torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} threads, {instruction_set}"
    print(f"{where}; torchvision {torchvision.__version__}. Differentiable operators run forward and backward.")
    print(f"{'':<54}{'Theirs, ms':>12}{'Ours, ms':>10}{'Speed-up':>10}  {'' if on_gpu else 'Target'}")
    for row in rows:
        if args.only in row.name:
            report(row, device)


if __name__ == "__main__":
    main()
