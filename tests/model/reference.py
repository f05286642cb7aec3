"""UPSNet's heads, losses and inference as they are defined: dense channels, plain loops, torchvision's operators.

From the model it takes only the parameters, the pyramid and which anchors, RoIs and instances were drawn.
A pyramid here is one image's P2 to P5, each [1, C, H, W].
"""

import math
from collections import Counter

import torch
from torch.nn import functional as F
from torchvision import ops

STRIDES = (4, 8, 16, 32, 64)
VOID = -1

# Boxes


def all_anchors(config, pyramid):
    """float64 [N, 4] for each of P2 to P6, by row, column and ratio."""
    levels = []
    for features, stride, size in zip(with_p6(pyramid), STRIDES, config.anchor_sizes, strict=True):
        shapes = []
        for ratio in config.anchor_ratios:
            w, h = size / math.sqrt(ratio), size * math.sqrt(ratio)
            if config.round_anchors:
                w = round(size / 8 / math.sqrt(ratio))
                w, h = 8 * w, 8 * round(w * ratio)
            shapes.append((w, h))
        rows, columns = features.shape[2:]
        centres = [((x + 0.5) * stride, (y + 0.5) * stride) for y in range(rows) for x in range(columns)]
        boxes = [[x - w / 2, y - h / 2, x + w / 2, y + h / 2] for x, y in centres for w, h in shapes]
        levels.append(torch.tensor(boxes, dtype=torch.float64))
    return levels


def encode(box, origin, weights):
    x, y, w, h = ops.box_convert(box, "xyxy", "cxcywh").tolist()
    x0, y0, w0, h0 = ops.box_convert(origin, "xyxy", "cxcywh").tolist()
    return torch.tensor([(x - x0) / w0, (y - y0) / h0, math.log(w / w0), math.log(h / h0)]) * torch.tensor(weights)


def decode(deltas, origins, weights, size):
    dx, dy, dw, dh = (deltas / torch.tensor(weights)).T
    x, y, w, h = ops.box_convert(origins, "xyxy", "cxcywh").T
    cap = math.log(1000 / 16)
    boxes = torch.stack([x + dx * w, y + dy * h, w * dw.clamp(max=cap).exp(), h * dh.clamp(max=cap).exp()], dim=1)
    return ops.clip_boxes_to_image(ops.box_convert(boxes, "cxcywh", "xyxy"), size).float()


def anchor_labels(anchors, target, ignore_border=True):
    """For each anchor 1 (positive), 0 (negative) or -1 (ignored), and the object that it overlaps most."""
    height, width = target.ids.shape
    inside = (anchors[:, :2] >= 0).all(1) & (anchors[:, 2] <= width) & (anchors[:, 3] <= height)
    if not ignore_border:
        x, y = ((anchors[:, :2] + anchors[:, 2:]) / 2).T
        inside = (x <= width) & (y <= height)
    labels = torch.where(inside, 0, -1)
    if not len(target.boxes):
        return labels, None
    overlaps = ops.box_iou(target.boxes.double(), anchors) * inside
    best, objects = overlaps.max(0)
    labels[best >= 0.3] = -1
    labels[best >= 0.7] = 1
    for row in overlaps:
        labels[(row > 0) & (row >= row.max() - 1e-9)] = 1
    return labels, objects


def roi_object(box, target):
    """The object that a RoI is foreground for, or None."""
    overlaps = ops.box_iou(target.boxes, box[None])[:, 0]
    return int(overlaps.argmax()) if len(overlaps) and overlaps.max() >= 0.5 else None


# Heads


def normed(layer, features):
    """Group norm, where the layer has it: up to 32 groups of at least four channels."""
    if getattr(layer, "norm", None) is None:
        return features
    groups = features.reshape(1, min(32, features.shape[1] // 4), -1)
    groups = (groups - groups.mean(2, keepdim=True)) / (groups.var(2, correction=0, keepdim=True) + 1e-5).sqrt()
    return groups.view(features.shape) * layer.norm.weight[:, None, None] + layer.norm.bias[:, None, None]


def conv(layer, features):
    return normed(layer, F.conv2d(features, layer.weight, layer.bias, padding=layer.weight.shape[-1] // 2))


def fpn(model, stages):
    neck, levels = model.fpn, []
    above = neck.context(stages[3].mean((2, 3)))[:, :, None, None]
    for level in (3, 2, 1, 0):
        merged = conv(neck.laterals[level], stages[level]) + above
        levels.insert(0, conv(neck.outputs[level], merged))
        above = merged.repeat_interleave(2, 2).repeat_interleave(2, 3)
    return levels


def with_p6(pyramid):
    return [*pyramid, pyramid[-1][:, :, ::2, ::2]]


def rpn_head(model, pyramid):
    """For each level, logits [N] and deltas [N, 4] in the anchors' order."""
    hidden = [conv(model.rpn.conv, features).relu() for features in with_p6(pyramid)]
    logits = [conv(model.rpn.objectness, level)[0].permute(1, 2, 0).flatten() for level in hidden]
    return logits, [conv(model.rpn.deltas, level)[0].permute(1, 2, 0).reshape(-1, 4) for level in hidden]


def roi_align(model, features, box, size, stride):
    inclusive = model.config.inclusive_boxes
    box = box - torch.tensor([0, 0, 1, 1]) if inclusive else box
    return ops.roi_align(features, [box[None]], size, 1 / stride, sampling_ratio=2, aligned=not inclusive)


def roi_level(box):
    x1, y1, x2, y2 = box.tolist()
    return min(5, max(2, math.floor(4 + math.log2(math.sqrt((x2 - x1) * (y2 - y1)) / 224))))


def roi_features(model, pyramid, box, size):
    return roi_align(model, pyramid[roi_level(box) - 2], box, size, 2 ** roi_level(box))


def box_head(model, pyramid, box):
    """Logits [1 + things] and deltas [things, 4]."""
    head = model.box_head
    hidden = head.fc2(head.fc1(roi_features(model, pyramid, box, 7).flatten()).relu()).relu()
    return head.scores(hidden), head.deltas(hidden).view(-1, 4)


def mask_head(model, pyramid, box, semantic_class):
    head, features = model.mask_head, roi_features(model, pyramid, box, 14)
    for layer in head.convs:
        features = conv(layer, features).relu()
    features = F.conv_transpose2d(features, head.upsample.weight, head.upsample.bias, stride=2).relu()
    return conv(head.logits, features)[0, semantic_class - model.categories.num_stuff]


def semantic_head(model, pyramid):
    """[K, H / 4, W / 4]."""
    levels = []
    for features in pyramid:
        for layer in model.semantic_head.convs:
            offset = conv(layer.offset, features)
            features = normed(layer, ops.deform_conv2d(features, offset, layer.weight, layer.bias, padding=1)).relu()
        levels.append(F.interpolate(features, pyramid[0].shape[2:], mode="bilinear", align_corners=False))
    return conv(model.semantic_head.logits, torch.cat(levels, dim=1))[0]


def upsampled(logits, size):
    return F.interpolate(logits[None], scale_factor=4, mode="bilinear", align_corners=False)[0, :, : size[0], : size[1]]


def sample_at(values, xs, ys):
    """An [H, W] map, bilinearly, at a grid of positions given as fractions of its sides."""
    grid = torch.stack(
        torch.meshgrid(
            *(torch.tensor([2 * at - 1 for at in axis], dtype=values.dtype) for axis in (xs, ys)), indexing="xy"
        ),
        2,
    )
    return F.grid_sample(values[None, None], grid[None], padding_mode="border", align_corners=False)[0, 0]


def bin_centres(low, high):
    return [low + (high - low) * (i + 0.5) / 28 for i in range(28)]


# The panoptic head


def covered(low, high, length):
    """The pixels whose centres lie in a span, or else the one that holds its centre."""
    return [i for i in range(length) if low <= i + 0.5 < high] or [min(int((low + high) / 2), length - 1)]


def instance_terms(logits, box, semantic_class, mask, stride, inclusive):
    """S and Y, each as large as `logits` [K, H, W] and 0 outside the box."""
    height, width = logits.shape[1:]
    s, y = torch.zeros(height, width), torch.zeros(height, width)
    if inclusive:
        x1, y1, x2, y2 = ((box - torch.tensor([0, 0, 1, 1])) / stride).tolist()
        left, top = min(math.floor(x1), width - 1), min(math.floor(y1), height - 1)
        window = slice(top, max(top, round(y2)) + 1), slice(left, max(left, round(x2)) + 1)
        bottom, right = max(top, math.floor(y2)) + 1, max(left, math.floor(x2)) + 1
        resized = F.interpolate(mask[None, None], (bottom - top, right - left), mode="bilinear", align_corners=False)
        y[top:bottom, left:right] = resized[0, 0]
    else:
        x1, y1, x2, y2 = (box / stride).tolist()
        columns, rows = covered(x1, x2, width), covered(y1, y2, height)
        window = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
        xs, ys = [(i + 0.5 - x1) / (x2 - x1) for i in columns], [(i + 0.5 - y1) / (y2 - y1) for i in rows]
        y[window] = sample_at(mask, xs, ys)
    s[window] = logits[semantic_class][window]
    return s, y


def panoptic_channels(logits, terms, num_stuff, learns_unlabelled):
    """Stuff, then one channel for each (S, Y), then unknown, and then unlabelled if the last logits are for that."""
    logits, unlabelled = (logits[:-1], logits[-1:]) if learns_unlabelled else (logits, [])
    things = logits[num_stuff:].amax(0) if len(logits) > num_stuff else torch.full_like(logits[0], -math.inf)
    unknown = things - (torch.stack([s for s, _ in terms]).amax(0) if terms else 0)
    return torch.stack([*logits[:num_stuff], *(s + y for s, y in terms), unknown, *unlabelled])


def smooth_argmax(logits, terms, windows, num_stuff, learns_unlabelled):
    """An instance has no channel outside its box, and a term of 0 always counts for unknown."""
    nothing = torch.zeros(logits.shape[1:])
    channels = panoptic_channels(logits, [*terms, (nothing, nothing - math.inf)], num_stuff, learns_unlabelled)
    for number, window in enumerate(windows, start=num_stuff):
        channels[number][~window] = -math.inf
    return channels.argmax(0)


def fuse(semantic, boxes, classes, masks, size, original, num_stuff, test, inclusive, learns_unlabelled=False):
    """At the original size: each pixel's class, its index among the boxes (-1 for none), and its semantic class."""
    logits = upsampled(semantic, size)
    if test.smooth_outlines:
        spans = zip(size, original, semantic.shape[1:], strict=True)
        ys, xs = ([(i + 0.5) * old / new / (4 * cells) for i in range(new)] for old, new, cells in spans)
        logits = torch.stack([sample_at(channel, xs, ys) for channel in semantic])
        boxes = [box * torch.tensor([original[1] / size[1], original[0] / size[0]] * 2) for box in boxes]
        size, inclusive = original, False
    kept = {}
    for index, (box, own_class, mask) in enumerate(zip(boxes, classes, masks, strict=True)):
        s, y = instance_terms(logits, box, own_class, mask, 1, inclusive)
        taken = torch.zeros(size, dtype=torch.bool)
        for other, (_, other_y) in kept.items():
            if classes[other] == own_class:
                taken |= other_y > 0
        area = int((y > 0).sum())
        if area and int((taken & (y > 0)).sum()) / area <= 0.3:
            kept[index] = s, y

    channel = panoptic_channels(logits, list(kept.values()), num_stuff, learns_unlabelled).argmax(0)
    if test.smooth_outlines:
        ones = torch.ones(1, *size)
        windows = [instance_terms(ones, boxes[index], 0, masks[index], 1, False)[0] > 0 for index in kept]
        channel = smooth_argmax(logits, list(kept.values()), windows, num_stuff, learns_unlabelled)
    semantic_class = logits[: len(logits) - learns_unlabelled].argmax(0)
    final, instance = torch.where(channel < num_stuff, channel, VOID), torch.full(size, -1)
    for number, index in enumerate(kept, start=num_stuff):
        pixels = channel == number
        votes = Counter(semantic_class[pixels].tolist())
        if stuff := [c for c in range(num_stuff) if votes[c] and 2 * votes[c] >= pixels.sum()]:
            final[pixels] = stuff[0]
        else:
            final[pixels], instance[pixels] = classes[index], index

    rows, columns = ([int((i + 0.5) * old / new) for i in range(new)] for old, new in zip(size, original, strict=True))
    final, instance, semantic_class = (values[rows][:, columns] for values in (final, instance, semantic_class))
    for stuff in range(num_stuff):
        if (final == stuff).sum() < test.stuff_area_limit:
            final[final == stuff] = VOID
    return final, instance, semantic_class


# Detection


def proposals(model, pyramid, size, count):
    found = []
    for anchors, logits, deltas in zip(all_anchors(model.config.rpn, pyramid), *rpn_head(model, pyramid), strict=True):
        best = logits.argsort(descending=True, stable=True)[:count]
        boxes, logits = decode(deltas[best], anchors[best], (1, 1, 1, 1), size), logits[best]
        sound = (boxes[:, 2:] > boxes[:, :2]).all(1)
        boxes, logits = boxes[sound], logits[sound]
        found += [(float(logits[i]), boxes[i]) for i in ops.nms(boxes, logits, 0.7)]
    return [box for _, box in sorted(found, key=lambda pair: -pair[0])[:count]]


def detections(model, pyramid, size, min_score, limit, per_class):
    """Boxes, scores and semantic classes, best first."""
    pairs = []
    for roi in proposals(model, pyramid, size, model.config.rpn.test_proposals):
        logits, deltas = box_head(model, pyramid, roi)
        for thing, box in enumerate(decode(deltas, roi[None], (10, 10, 5, 5), size)):
            score = float(logits.softmax(0)[1 + thing])
            if score > min_score and (box[2:] > box[:2]).all():
                pairs.append((box, score, model.categories.num_stuff + thing))
    kept = []
    for box, score, own_class in sorted(pairs, key=lambda pair: -pair[1]):
        rivals = [other for other, _, other_class in kept if other_class == own_class or not per_class]
        if len(kept) < limit and all(ops.box_iou(box[None], other[None]) <= 0.5 for other in rivals):
            kept.append((box, score, own_class))
    return tuple(zip(*kept, strict=True))


# Losses of one image


def mean(values, count=None):
    count = len(values) if count is None else count
    return sum(values, torch.zeros(())) / count if count else torch.zeros(())


def smooth_l1(difference, beta):
    return torch.where(difference.abs() < beta, difference**2 / (2 * beta), difference.abs() - beta / 2).sum()


def binary_cross_entropy(logits, truth):
    return -(truth * F.logsigmoid(logits) + (1 - truth) * F.logsigmoid(-logits)).mean()


def summed_cross_entropy(logits, labels):
    """Of [K, H, W] logits, over the labelled pixels."""
    return -logits.log_softmax(0).gather(0, labels.clamp(min=0)[None])[0][labels != VOID].sum()


def rpn_losses(model, pyramid, target, sampled):
    anchors = torch.cat(all_anchors(model.config.rpn, pyramid))
    logits, deltas = map(torch.cat, rpn_head(model, pyramid))
    labels, objects = anchor_labels(anchors, target, model.config.rpn.ignore_border_anchors)
    scores, distances = [], []
    for i in sampled:
        scores.append(binary_cross_entropy(logits[i], labels[i]))
        if labels[i] == 1:
            distances.append(smooth_l1(deltas[i] - encode(target.boxes[objects[i]], anchors[i], (1, 1, 1, 1)), 1 / 9))
    return {"rpn_cls_loss": mean(scores), "rpn_bbox_loss": mean(distances, len(sampled))}


def instance_losses(model, pyramid, target, rois):
    height, width = target.ids.shape
    scores, distances, masks = [], [], []
    for box in rois:
        logits, deltas = box_head(model, pyramid, box)
        if (index := roi_object(box, target)) is None:
            scores.append(-logits.log_softmax(0)[0])
            continue
        own_class = target.classes[index + 1]
        thing = own_class - model.categories.num_stuff
        scores.append(-logits.log_softmax(0)[1 + thing])
        distances.append(smooth_l1(deltas[thing] - encode(target.boxes[index], box, (10, 10, 5, 5)), 1))
        x1, y1, x2, y2 = box.tolist()
        xs, ys = bin_centres(x1 / width, x2 / width), bin_centres(y1 / height, y2 / height)
        truth = sample_at((target.ids == index + 1).double(), xs, ys) >= 0.5
        masks.append(binary_cross_entropy(mask_head(model, pyramid, box, own_class), truth.float()))
    masks = masks[: model.config.mask_head.max_rois]
    return {"cls_loss": mean(scores), "bbox_loss": mean(distances, len(rois)), "mask_loss": mean(masks)}


def semantic_losses(model, logits, target):
    labels, weight = target.classes[target.ids.long()], model.config.semantic_head.loss_weight
    whole = mean([summed_cross_entropy(upsampled(logits, labels.shape), labels)], int((labels != VOID).sum()))
    crops = []
    for box in target.boxes:
        x1, y1, x2, y2 = box.tolist()
        wanted = labels[[int(y) for y in bin_centres(y1, y2)]][:, [int(x) for x in bin_centres(x1, x2)]]
        crops.append(summed_cross_entropy(roi_align(model, logits[None], box, 28, 4)[0], wanted) / 28**2)
    return {"fcn_loss": weight * whole, "fcn_roi_loss": 0.2 * weight * mean(crops)}


def panoptic_loss(model, pyramid, logits, target, chosen):
    num_stuff = model.categories.num_stuff
    rows, columns = ([min(i + 2, side - 1) for i in range(0, side, 4)] for side in target.ids.shape)
    ids, logits = target.ids[rows][:, columns], logits[:, : len(rows), : len(columns)]
    labels = target.classes[ids.long()]
    unlabelled = labels == len(model.categories)
    labels[labels >= num_stuff] = num_stuff + len(chosen)
    labels[unlabelled] += 1
    terms = []
    for channel, index in enumerate(chosen, start=num_stuff):
        labels[ids == index + 1] = channel
        box, own_class = target.boxes[index], target.classes[index + 1]
        mask = mask_head(model, pyramid, box, own_class)
        terms.append(instance_terms(logits, box, own_class, mask, 4, model.config.inclusive_boxes))
    channels = panoptic_channels(logits, terms, num_stuff, model.config.learn_unlabelled)
    loss = summed_cross_entropy(channels, labels) / labels.numel()
    return {"panoptic_loss": model.config.panoptic_head.loss_weight * loss}


def losses(model, pyramid, target, anchors, rois, instances):
    logits = semantic_head(model, pyramid)
    return (
        rpn_losses(model, pyramid, target, anchors)
        | instance_losses(model, pyramid, target, rois)
        | semantic_losses(model, logits, target)
        | panoptic_loss(model, pyramid, logits, target, instances)
    )
