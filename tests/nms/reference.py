"""NMS as the textbook has it, and boxes to try it on."""

import numpy as np
import torch


def greedy_nms(boxes, scores, threshold):
    boxes, scores = boxes.double().cpu().numpy(), scores.double().cpu().numpy()
    finite = np.flatnonzero(np.isfinite(boxes).all(1) & np.isfinite(scores))
    order = np.array(sorted(finite, key=lambda index: (-scores[index], index)), dtype=int)
    left = boxes[order].T.copy()
    kept = []
    while len(order):
        kept.append(int(order[0]))
        best, (x1, y1, x2, y2) = left[:, 0], left
        width = np.minimum(x2, best[2]) - np.maximum(x1, best[0])
        height = np.minimum(y2, best[3]) - np.maximum(y1, best[1])
        both = width.clip(min=0) * height.clip(min=0)
        areas = (x2 - x1) * (y2 - y1)
        iou = np.divide(both, areas + areas[0] - both, out=np.zeros_like(both), where=both > 0)
        stays = iou <= threshold
        stays[0] = False
        order, left = order[stays], left.compress(stays, axis=1)
    return kept


def clustered(count, seed=None):
    """Boxes that crowd around a few objects, and their scores."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    objects = torch.rand(1 + count // 100, 4, generator=generator) * torch.tensor([600, 600, 150, 150]) + 10
    centres, sides = objects[torch.randint(len(objects), (count,), generator=generator)].chunk(2, 1)
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1)
    noise = 0.1 * sides.repeat(1, 2) * torch.randn(count, 4, generator=generator)
    return boxes + noise, torch.randn(count, generator=generator)
