"""The binding of lib/cuda/. Each function queues work on torch's current stream, in a workspace that torch allocates.
A failed CUDA call raises RuntimeError.

The tests link this same file to an emulated build of the kernels, and give it CPU tensors.
"""

from libcpp.vector cimport vector

include "tasks.pxi"


cdef extern from "cuda/kernels.h" namespace "upsnet::cuda":
    cdef struct Queue:
        int device
        void* stream
        void* (*allocate)(void*, size_t) except NULL
        void* owner

    void launch_nms "upsnet::cuda::nms"(const NmsTask&, const Queue&) except +
    void launch_proposals "upsnet::cuda::proposals"(const ProposalTask&, const Queue&) except +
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


def architectures():
    """The cards that this build has machine code for. It has PTX for later ones."""
    return ", ".join([f"sm_{number // 10}" for number in built_architectures()])


def toolkit():
    return f"{toolkit_version() // 1000}.{toolkit_version() % 1000 // 10}"
