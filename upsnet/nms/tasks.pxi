# Tensors to the structs of lib/common/; fusion also takes NumPy arrays. Every pointer is checked here for type and
# layout, and every length for its range, since the kernels trust them.

from libc.stdint cimport int16_t, int32_t, int64_t, uintptr_t

import numpy as np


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


cdef extern from "common/fusion.h" namespace "upsnet":
    const int kMaxRoiLevels

    cdef cppclass DeformShape:
        int images, height, width, channels, out_height, out_width
        int kernel[2]
        int stride[2]
        int padding[2]

    cdef struct FeatureMap:
        void* values
        int height, width, stride

    cdef struct RoiAlignTask:
        FeatureMap level[4]
        int levels, images, channels, count, size
        const Box* boxes
        const int64_t* image_index
        bint inclusive
        void* crops

    cdef struct SemanticMap:
        const void* values
        const int16_t* numbers
        bint is_half
        int channels, planes
        int cells[2]
        int64_t strides[3]

    cdef struct FusionTask:
        SemanticMap semantic
        int stuff, classes, count, grid
        double steps[2]
        int pixels[2]
        int shown[2]
        bint zeros_outside
        double overlap_limit
        const int64_t* instance_classes
        const int64_t* start
        const int64_t* stop
        const int64_t* mask_stop
        const float* mask_origin
        const float* mask_extent
        const float* masks
        int32_t* winners
        int16_t* own_classes
        int64_t* votes
        int64_t* areas


cdef str type_name(array):
    return str(array.dtype).removeprefix("torch.")


cdef tuple strides_of(array):
    """In elements."""
    return tuple([step // array.itemsize for step in array.strides]) if isinstance(array, np.ndarray) else array.stride()


cdef void* address(array, str dtype, tuple shape, bint dense=True) except? NULL:
    is_numpy = isinstance(array, np.ndarray)
    is_dense = array.flags.c_contiguous if is_numpy else array.is_contiguous()
    if type_name(array) != dtype or array.shape != shape or (dense and not is_dense):
        raise ValueError(f"a kernel needs dense {dtype} {list(shape)}, and got {type_name(array)} {list(array.shape)}")
    return <void*><uintptr_t>(array.ctypes.data if is_numpy else array.data_ptr())


cdef float* floats(tensor, tuple shape) except? NULL:
    return <float*>address(tensor, "float32", shape)


cdef int64_t* longs(tensor, tuple shape) except? NULL:
    return <int64_t*>address(tensor, "int64", shape)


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
        level.deltas = <float*>address(deltas[index], "float32", (task.images, 4 * task.anchors, height, width), False)
        level.delta_strides = deltas[index].stride()
    task.boxes = <Box*>floats(boxes, (task.images, task.post_nms, 4))
    task.scores = floats(scores, (task.images, task.post_nms))
    task.counts = longs(counts, (task.images,))
    task.non_finite = longs(non_finite, (task.images,))
    task.degenerate = longs(degenerate, (task.images,))
    return task


cdef float* deform_shape(DeformShape* shape, input, offset, kernel, stride, padding) except? NULL:
    """Fills `shape`, and gives the offsets."""
    shape.images, shape.height, shape.width, shape.channels = [length(side) for side in input.shape]
    _, shape.out_height, shape.out_width, _ = [length(side) for side in offset.shape]
    if max(input.shape[:3].numel(), offset.shape[:3].numel()) >= 2**31:
        raise ValueError("`input` or the output has 2^31 pixels or more. Split the batch.")
    shape.kernel = tuple(kernel)
    shape.stride = stride
    shape.padding = padding
    return floats(offset, (shape.images, shape.out_height, shape.out_width, 2 * kernel[0] * kernel[1]))


cdef RoiAlignTask roi_align_task(levels, level_type, strides, boxes, image_index, inclusive, crops, crop_type) except *:
    cdef RoiAlignTask task
    cdef FeatureMap* level
    if not len(strides) == len(levels) <= kMaxRoiLevels:
        raise ValueError(f"a kernel takes up to {kMaxRoiLevels} levels with a stride each, and got {len(levels)}")
    task.levels, task.images, task.inclusive = len(levels), length(levels[0].shape[0]), inclusive
    task.count, task.size, _, task.channels = [length(side) for side in crops.shape]
    length(crops.shape[1:].numel())
    for index in range(kMaxRoiLevels):
        level = &task.level[index]
        level.values = NULL
        if index < task.levels:
            level.height, level.width = [length(side) for side in levels[index].shape[1:3]]
            level.stride = strides[index]
            level.values = address(levels[index], level_type, (task.images, level.height, level.width, task.channels))
    task.boxes = <Box*>floats(boxes, (task.count, 4))
    task.image_index = longs(image_index, (task.count,))
    task.crops = address(crops, crop_type, (task.count, task.size, task.size, task.channels))
    return task


cdef SemanticMap semantic_map(values, numbers, channels) except *:
    cdef SemanticMap semantic
    planes, rows, columns = shape = tuple(values.shape)
    if min(shape) < 1 or (planes != channels if numbers is None else strides_of(numbers) != strides_of(values)):
        raise ValueError(f"a kernel needs logits of {channels} channels, or numbers laid out like them, and got {list(shape)}")
    semantic.is_half = type_name(values) == "float16"
    semantic.values = address(values, "float16" if semantic.is_half else "float32", shape, False)
    semantic.numbers = <int16_t*>(NULL if numbers is None else address(numbers, "int16", shape, False))
    semantic.channels, semantic.planes = length(channels), length(planes)
    semantic.cells = (length(columns), length(rows))
    semantic.strides = strides_of(values)
    return semantic


cdef FusionTask fusion_task(semantic, instances, rule, outputs) except *:
    """The arguments are described in upsnet/nms/fusion.py."""
    cdef FusionTask task
    classes, masks, start, stop, mask_stop, mask_origin, mask_extent = instances
    winners, own_classes, votes, areas = outputs
    task.semantic = semantic_map(semantic[0], semantic[1], semantic[2])
    task.stuff, task.classes, task.count = rule.stuff, rule.classes, length(len(classes))
    channels, shape = 1 + task.stuff + task.count, tuple(winners.shape)
    if not 0 <= task.stuff <= task.classes <= task.semantic.channels or channels > 2**24 or min(shape) < 1:
        raise ValueError(f"a kernel cannot fuse {task.count} instances and {task.classes} classes on {list(shape)} pixels")
    task.steps = rule.steps[::-1]
    task.pixels = [length(side) for side in shape[::-1]]
    task.shown = [length(side) for side in rule.shown[::-1]]
    task.zeros_outside, task.overlap_limit = rule.zeros_outside, rule.overlap_limit
    task.instance_classes = longs(classes, (task.count,))
    task.grid = length(masks.shape[1])
    if not 1 <= task.grid <= 2**15:
        raise ValueError(f"a kernel cannot read masks of {task.grid} cells a side")
    task.masks = floats(masks, (task.count, task.grid, task.grid))
    pairs = (task.count, 2)
    task.start, task.stop, task.mask_stop = longs(start, pairs), longs(stop, pairs), longs(mask_stop, pairs)
    task.mask_origin, task.mask_extent = floats(mask_origin, pairs), floats(mask_extent, pairs)
    task.winners = <int32_t*>address(winners, "int32", shape)
    task.own_classes = <int16_t*>(address(own_classes, "int16", shape) if len(own_classes) else NULL)
    task.votes, task.areas = longs(votes, (channels, task.stuff + 1)), longs(areas, (channels,))
    return task
