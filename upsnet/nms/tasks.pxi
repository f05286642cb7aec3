# Tensors to the structs of lib/common/tasks.h. Every pointer is checked here for type and layout, and every length
# for its range, since the kernels trust them.

from libc.stdint cimport int64_t, uintptr_t

import torch


cdef extern from "common/tasks.h" namespace "upsnet":
    const int kMaxLevels

    cdef struct Box:
        pass

    cdef struct NmsTask:
        const Box* boxes
        const float* scores
        int size, limit
        float threshold
        int64_t* keep
        int64_t* count

    cdef struct ProposalLevel:
        const float* logits
        const float* deltas
        int64_t delta_strides[4]
        int size, width, stride

    cdef struct ProposalTask:
        ProposalLevel level[8]
        int levels, images, anchors, pre_nms, post_nms
        const float* anchor_shapes
        const float* image_sizes
        float threshold, min_size
        Box* boxes
        float* scores
        int64_t* counts
        int64_t* non_finite
        int64_t* degenerate


cdef void* address(tensor, dtype, tuple shape, bint dense=True) except? NULL:
    if tensor.dtype is not dtype or tensor.shape != shape or (dense and not tensor.is_contiguous()):
        raise ValueError(f"a kernel needs dense {dtype} {list(shape)}, and got {tensor.dtype} {list(tensor.shape)}")
    return <void*><uintptr_t>tensor.data_ptr()


cdef float* floats(tensor, tuple shape) except? NULL:
    return <float*>address(tensor, torch.float32, shape)


cdef int64_t* longs(tensor, tuple shape) except? NULL:
    return <int64_t*>address(tensor, torch.int64, shape)


cdef int length(count) except -1:
    """Leaves the kernels room to round up to whole vectors and blocks."""
    if not 0 <= count <= 2**30:
        raise ValueError(f"a kernel takes lengths up to 2^30, and got {count}")
    return count


cdef NmsTask nms_task(boxes, scores, float threshold, keep, count) except *:
    cdef NmsTask task
    task.size, task.limit, task.threshold = length(boxes.shape[0]), length(keep.shape[0]), threshold
    task.boxes = <Box*>floats(boxes, (task.size, 4))
    task.scores = floats(scores, (task.size,))
    task.keep = longs(keep, (task.limit,))
    task.count = longs(count, ())
    return task


cdef ProposalTask proposal_task(
    logits, deltas, anchor_shapes, strides, image_sizes, pre_nms, float threshold, float min_size, outputs
) except *:
    cdef ProposalTask task
    cdef ProposalLevel* level
    boxes, scores, counts, non_finite, degenerate = outputs
    if len(logits) > kMaxLevels:
        raise ValueError(f"a kernel takes up to {kMaxLevels} levels, and got {len(logits)}")
    task.levels, task.images, task.anchors = len(logits), length(boxes.shape[0]), length(anchor_shapes.shape[1])
    task.pre_nms, task.post_nms = length(min(pre_nms, 2**30)), length(boxes.shape[1])
    task.threshold, task.min_size = threshold, min_size
    task.anchor_shapes = floats(anchor_shapes, (task.levels, task.anchors, 2))
    task.image_sizes = floats(image_sizes, (task.images, 2))
    for index in range(task.levels):
        level = &task.level[index]
        _, height, width, _ = logits[index].shape
        level.size, level.width, level.stride = length(height * width * task.anchors), width, strides[index]
        level.logits = floats(logits[index], (task.images, height, width, task.anchors))
        level.deltas = <float*>address(deltas[index], torch.float32, (task.images, 4 * task.anchors, height, width), False)
        level.delta_strides = deltas[index].stride()
    task.boxes = <Box*>floats(boxes, (task.images, task.post_nms, 4))
    task.scores = floats(scores, (task.images, task.post_nms))
    task.counts = longs(counts, (task.images,))
    task.non_finite = longs(non_finite, (task.images,))
    task.degenerate = longs(degenerate, (task.images,))
    return task
