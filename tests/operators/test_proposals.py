import itertools
import math
from dataclasses import dataclass

import pytest
import torch

from tests.nms.reference import greedy_nms
from upsnet.errors import InputError
from upsnet.operators import pyramid_proposal


@dataclass
class Case:
    logits: list
    deltas: list
    shapes: torch.Tensor
    strides: list
    sizes: torch.Tensor
    pre_nms: int = 150
    post_nms: int = 100
    min_size: float = 0.0

    def run(self, device, convert=lambda level: level):
        logits, deltas = ([convert(level.to(device)) for level in levels] for levels in (self.logits, self.deltas))
        settings = {"pre_nms": self.pre_nms, "post_nms": self.post_nms, "min_size": self.min_size, "iou_threshold": 0.7}
        return pyramid_proposal(logits, deltas, self.shapes.to(device), self.strides, self.sizes.to(device), **settings)

    def check(self, device, convert=lambda level: level):
        found = self.run(device, convert)
        assert found.boxes.shape == (len(self.sizes), self.post_nms, 4)
        for image in range(len(self.sizes)):
            rows, non_finite, degenerate = self.expected(image)
            assert [int(counter[image]) for counter in found[2:]] == [len(rows), non_finite, degenerate]
            padded = torch.tensor(rows + [[0.0] * 5] * (self.post_nms - len(rows))).reshape(-1, 5)
            torch.testing.assert_close(found.boxes[image].cpu(), padded[:, :4], rtol=0, atol=1e-3)
            assert torch.equal(found.scores[image].cpu(), padded[:, 4])
        return found

    def expected(self, image):
        """The operator's definition, one anchor at a time."""
        kept, non_finite, degenerate = [], 0, 0
        height, width = self.sizes[image].tolist()
        for level, stride in enumerate(self.strides):
            logits, deltas = self.logits[level][image].tolist(), self.deltas[level][image].tolist()
            anchors, rows, columns = self.logits[level].shape[1:]
            ranked = [
                (logits[a][y][x], y, x, a) for y, x, a in itertools.product(*map(range, (rows, columns, anchors)))
            ]
            ranked.sort(key=lambda entry: (0, 0) if math.isnan(entry[0]) else (1, -entry[0]))
            usable = []
            for score, y, x, a in ranked[: self.pre_nms]:
                dx, dy, dw, dh = (deltas[4 * a + i][y][x] for i in range(4))
                w, h = self.shapes[level, a].tolist()
                cx, cy = (x + 0.5) * stride + dx * w, (y + 0.5) * stride + dy * h
                if not all(abs(value) < 3.4e38 for value in (score, cx, cy, dw, dh)):
                    non_finite += 1
                    continue
                w, h = w * math.exp(min(dw, math.log(1000 / 16))), h * math.exp(min(dh, math.log(1000 / 16)))
                x1, x2 = (min(max(edge, 0), width) for edge in (cx - w / 2, cx + w / 2))
                y1, y2 = (min(max(edge, 0), height) for edge in (cy - h / 2, cy + h / 2))
                if min(x2 - x1, y2 - y1) <= self.min_size:
                    degenerate += 1
                else:
                    usable.append([x1, y1, x2, y2, score])
            table = torch.tensor(usable, dtype=torch.float64).reshape(-1, 5)
            kept += [usable[i] for i in greedy_nms(table[:, :4], table[:, 4], 0.7)]
        return sorted(kept, key=lambda row: -row[4])[: self.post_nms], non_finite, degenerate


def random_case(images=2, maps=((16, 24), (8, 12), (4, 6)), anchors=3, **settings):
    strides = [4 * 2**level for level in range(len(maps))]
    return Case(
        [torch.randn(images, anchors, *size) for size in maps],
        [0.3 * torch.randn(images, 4 * anchors, *size) for size in maps],
        (4 + 6 * torch.rand(len(maps), anchors, 2)) * torch.tensor(strides).view(-1, 1, 1),
        strides,
        (4 * torch.tensor(maps[0] if maps else (1, 1)) * (1 - 0.4 * torch.rand(images, 2))).int(),
        **settings,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"images": 1, "maps": [(60, 70), (30, 35), (15, 18), (8, 9), (4, 5)], "pre_nms": 300, "post_nms": 400},
        {"images": 1, "maps": [(40, 45)], "pre_nms": 1100, "post_nms": 1100},
        {"images": 3, "anchors": 1, "pre_nms": 64, "post_nms": 65},
        {"images": 1, "maps": [(5, 5)] * 8, "pre_nms": 10**9, "post_nms": 7},
        {"maps": [(2, 2), (0, 3), (20, 20)]},
        {"min_size": 20.0},
        {"pre_nms": 1, "post_nms": 1},
        {"pre_nms": 0},
        {"post_nms": 0},
        {"images": 0},
        {"maps": []},
        {"maps": [(0, 0)]},
    ],
    ids=str,
)
def test_agrees_with_the_definition(box_device, settings):
    random_case(**settings).check(box_device)


@pytest.mark.parametrize("pattern", ["constant", "few values", "rising", "every 31st"])
def test_tied_and_ordered_logits(box_device, pattern):
    """Ties go by level and then by index. The last two defeat a cut that is estimated from a sample."""
    case = random_case(images=1, maps=[(30, 40), (15, 20)])
    for level in case.logits:
        index = torch.arange(level.numel()).float()
        values = {
            "constant": 0 * index,
            "few values": torch.randint_like(index, 3),
            "rising": index,
            "every 31st": torch.rand_like(index) + (index % 31 == 0),
        }
        level.permute(0, 2, 3, 1).copy_(values[pattern].view(1, *level.shape[2:], 3))
    case.check(box_device)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf, 3e38, -1e4, 50.0])
def test_wild_logits_and_deltas_are_dropped_and_counted(box_device, poison):
    case = random_case()
    for level in case.logits + case.deltas:
        level[torch.rand_like(level) < 0.03] = poison
    found = case.check(box_device)
    assert found.boxes.isfinite().all() and found.scores.isfinite().all()
    assert (found.degenerate if abs(poison) < 1e5 else found.non_finite).min() > 0


@pytest.mark.parametrize("field", ["logits", "deltas"])
def test_a_dead_network_gives_no_boxes_and_says_why(box_device, field):
    case = random_case()
    for level in getattr(case, field):
        level[0] = torch.nan
    found = case.check(box_device)
    assert found.counts[0] == 0 and found.non_finite[0] == 150 + 150 + 72 and found.counts[1] > 0


def test_channels_last_slices_that_need_gradients(box_device):
    def inside_a_wider_tensor(level):
        wide = torch.cat([level, level], 1).contiguous(memory_format=torch.channels_last)
        return wide.requires_grad_()[:, level.shape[1] :]

    assert not random_case().check(box_device, inside_a_wider_tensor).boxes.requires_grad


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_precisions_are_decoded_in_float32(box_device, dtype):
    case = random_case()
    case.logits, case.deltas = ([level.to(dtype) for level in levels] for levels in (case.logits, case.deltas))
    with torch.autocast(box_device.type, torch.bfloat16):
        case.check(box_device)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("strides", lambda strides: strides[:2], "one entry for each"),
        ("deltas", lambda deltas: [level[:, :8] for level in deltas], r"`deltas` must have shape \[2, 12, 16, 24\]"),
        ("sizes", lambda sizes: sizes[:1], r"`logits` must have shape \[1, 3, H, W\]"),
        ("shapes", lambda shapes: shapes[:2], r"`anchor_shapes` must have shape \[3, A, 2\]"),
        ("pre_nms", lambda _: -1, "`pre_nms` must be at least 0"),
    ],
)
def test_bad_arguments_are_named(field, change, message):
    case = random_case()
    setattr(case, field, change(getattr(case, field)))
    with pytest.raises(InputError, match=message):
        case.run("cpu")


def test_a_tensor_on_another_device_is_named():
    with pytest.raises(InputError, match="`anchor_shapes` is on cpu, and other inputs are on meta"):
        random_case().run("cpu", lambda level: level.to("meta"))
