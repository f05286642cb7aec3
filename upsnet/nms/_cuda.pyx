"""The binding of lib/cuda/. Each function queues work on torch's current stream, in a workspace that torch allocates.
A failed CUDA call raises RuntimeError.

The tests link this same file to an emulated build of the kernels, and give it CPU tensors.
"""

from libcpp.vector cimport vector

import torch

include "tasks.pxi"


cdef extern from "cuda/kernels.h" namespace "upsnet::cuda":
    cdef struct Queue:
        int device
        void* stream
        void* (*allocate)(void*, size_t) except NULL
        void* owner

    cdef enum class Precision:
        kFloat32, kFloat16, kBfloat16

    cdef cppclass DeformTile(DeformShape):
        Precision precision
        const void* input
        const float* offset
        int first, count
        void* columns

    cdef struct CrossEntropyTask:
        Precision precision
        const void* logits
        const int64_t* labels
        int height, width, classes, label_height, label_width
        float* losses
        float* gradient

    void launch_nms "upsnet::cuda::nms"(const NmsTask&, const Queue&) except +
    void launch_proposals "upsnet::cuda::proposals"(const ProposalTask&, const Queue&) except +
    void launch_sample "upsnet::cuda::deform_sample"(const DeformTile&, const Queue&) except +
    void launch_scatter "upsnet::cuda::deform_scatter"(const DeformTile&, float*, float*, const Queue&) except +
    void roi_align_forward(const RoiAlignTask&, Precision, const Queue&) except +
    void roi_align_backward(const RoiAlignTask&, Precision, const Queue&) except +
    void launch_cross_entropy "upsnet::cuda::cross_entropy"(const CrossEntropyTask&, const Queue&) except +
    void launch_fusion "upsnet::cuda::fuse"(const FusionTask&, const Queue&) except +
    vector[int] built_architectures "upsnet::cuda::architectures"()
    int toolkit_version()


cdef class Workspace:
    """Holds tensors until the launches are queued. Torch reuses their memory only for later work on the same stream."""

    cdef object device
    cdef list tensors

    def __init__(self, device):
        self.device, self.tensors = device, []

    cdef Queue queue(self) except *:
        cdef Queue queue
        cdef uintptr_t stream = 0
        queue.device = 0
        if self.device.type == "cuda":
            queue.device, stream = self.device.index, torch.cuda.current_stream(self.device).cuda_stream
        queue.stream, queue.allocate, queue.owner = <void*>stream, allocate, <void*>self
        return queue


cdef void* allocate(void* owner, size_t size) except NULL:
    cdef Workspace workspace = <Workspace>owner
    tensor = torch.empty(size, dtype=torch.uint8, device=workspace.device)
    workspace.tensors.append(tensor)
    return <void*><uintptr_t>tensor.data_ptr()


def nms(boxes, scores, threshold, keep, count):
    cdef NmsTask task = nms_task(boxes, scores, threshold, keep, count)
    cdef Workspace workspace = Workspace(boxes.device)
    cdef Queue queue = workspace.queue()
    with torch.cuda.device_of(boxes):
        launch_nms(task, queue)


def proposals(logits, deltas, anchor_shapes, strides, image_sizes, pre_nms, threshold, min_size, outputs):
    cdef ProposalTask task = proposal_task(
        logits, deltas, anchor_shapes, strides, image_sizes, pre_nms, threshold, min_size, outputs
    )
    cdef Workspace workspace = Workspace(image_sizes.device)
    cdef Queue queue = workspace.queue()
    with torch.cuda.device_of(image_sizes):
        launch_proposals(task, queue)


cdef Precision precision_of(tensor) except *:
    if tensor.dtype is torch.float32:
        return Precision.kFloat32
    if tensor.dtype is torch.float16:
        return Precision.kFloat16
    if tensor.dtype is torch.bfloat16:
        return Precision.kBfloat16
    raise ValueError(f"a kernel takes float32, float16 or bfloat16, and got {tensor.dtype}")


cdef DeformTile deform_tile(input, offset, geometry, first, columns) except *:
    cdef DeformTile tile
    kernel, stride, padding = geometry
    tile.offset = deform_shape(&tile, input, offset, kernel, stride, padding)
    if not 0 <= first < first + len(columns) <= offset.shape[:3].numel():
        raise ValueError(f"a kernel got {len(columns)} pixels from {first} on, which the output does not have")
    length(columns.numel())
    tile.precision, tile.first, tile.count = precision_of(input), first, len(columns)
    tile.input = address(input, type_name(input), tuple(input.shape))
    tile.columns = address(columns, type_name(input), (tile.count, kernel[0] * kernel[1] * tile.channels))
    return tile


def deform_sample(input, offset, geometry, first, columns):
    """Fills `columns` for the output pixels from `first` on. `geometry` is the kernel's size, the stride and the padding."""
    cdef DeformTile tile = deform_tile(input, offset, geometry, first, columns)
    cdef Workspace workspace = Workspace(input.device)
    cdef Queue queue = workspace.queue()
    with torch.cuda.device_of(input):
        launch_sample(tile, queue)


def deform_scatter(input, offset, geometry, first, columns, grad_input, grad_offset):
    """Passes the gradient in `columns` on, and leaves the samples in its place."""
    cdef DeformTile tile = deform_tile(input, offset, geometry, first, columns)
    cdef float* to_input = floats(grad_input, tuple(input.shape))
    cdef float* to_offset = floats(grad_offset, tuple(offset.shape))
    cdef Workspace workspace = Workspace(input.device)
    cdef Queue queue = workspace.queue()
    with torch.cuda.device_of(input):
        launch_scatter(tile, to_input, to_offset, queue)


def roi_align(levels, strides, boxes, image_index, inclusive, crops, bint backward):
    """Fills `crops` from `levels`, or, `backward`, adds to the float32 gradients `levels` from the gradient `crops`."""
    cdef RoiAlignTask task = roi_align_task(
        levels, "float32" if backward else type_name(crops), strides, boxes, image_index, inclusive, crops, type_name(crops)
    )
    cdef Precision precision = precision_of(crops)
    cdef Workspace workspace = Workspace(crops.device)
    cdef Queue queue = workspace.queue()
    with torch.cuda.device_of(crops):
        if backward:
            roi_align_backward(task, precision, queue)
        else:
            roi_align_forward(task, precision, queue)


def cross_entropy(logits, labels, gradient):
    """Fills `gradient` and returns the loss, as a tensor."""
    cdef CrossEntropyTask task
    task.height, task.width, task.classes = [length(side) for side in logits.shape]
    task.label_height, task.label_width = [length(side) for side in labels.shape]
    losses = gradient.new_empty(task.label_height, task.width + 1)
    length(max(logits.numel(), losses.numel()))
    task.precision, task.logits = precision_of(logits), address(logits, type_name(logits), tuple(logits.shape))
    task.labels = longs(labels, tuple(labels.shape))
    task.losses, task.gradient = floats(losses, tuple(losses.shape)), floats(gradient, tuple(logits.shape))
    cdef Workspace workspace = Workspace(logits.device)
    cdef Queue queue = workspace.queue()
    with torch.cuda.device_of(logits):
        launch_cross_entropy(task, queue)
    return losses.sum()


def fuse(semantic, instances, rule, outputs):
    cdef FusionTask task = fusion_task(semantic, instances, rule, outputs)
    cdef Workspace workspace = Workspace(outputs[0].device)
    cdef Queue queue = workspace.queue()
    with torch.cuda.device_of(outputs[0]):
        launch_fusion(task, queue)


def architectures():
    """The cards that this build has machine code for. It has PTX for later ones."""
    return ", ".join([f"sm_{number // 10}" for number in built_architectures()])


def toolkit():
    return f"{toolkit_version() // 1000}.{toolkit_version() % 1000 // 10}"
