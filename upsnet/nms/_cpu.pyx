"""The binding of lib/cpu/. Each function fills the output tensors that it is given, on torch's number of threads."""

from libcpp.string cimport string
from libcpp.vector cimport vector

include "tasks.pxi"


cdef extern from "cpu/kernels.h" namespace "upsnet::cpu" nogil:
    cdef struct DeformTask:
        const float* input
        const float* offset
        const float* weight
        int images, height, width, channels, out_height, out_width, out_channels
        int kernel[2]
        int stride[2]
        int padding[2]

    cdef struct DeformGradients:
        float* input
        float* offset
        float* weight

    cdef struct FeatureMap:
        float* values
        int height, width, stride

    cdef cppclass RoiAlignTask:
        vector[FeatureMap] levels
        int images, channels, count, size
        const Box* boxes
        const int64_t* image_index
        bint inclusive
        float* crops

    cdef struct CrossEntropyTask:
        const float* logits
        const int64_t* labels
        int height, width, classes, label_height, label_width
        float* gradient

    cdef cppclass Kernels:
        void nms(const NmsTask&, int) except +
        void proposals(const ProposalTask&, int) except +
        void deform_forward(const DeformTask&, const float*, float*, int) except +
        void deform_backward(const DeformTask&, const float*, const DeformGradients&, int) except +
        void roi_align_forward(const RoiAlignTask&, int) except +
        void roi_align_backward(const RoiAlignTask&, int) except +
        double cross_entropy(const CrossEntropyTask&, int) except +

    cdef cppclass InstructionSet:
        string name
        const Kernels* kernels

    vector[InstructionSet] available_sets "upsnet::cpu::instruction_sets"()


cdef vector[InstructionSet] available = available_sets()
cdef const Kernels* kernels = available[0].kernels


def instruction_sets():
    """Those that this processor has. The first is the fastest, and the default."""
    return [available[index].name.decode() for index in range(available.size())]


def use_instruction_set(name):
    global kernels
    kernels = available[instruction_sets().index(name)].kernels


def nms(boxes, scores, threshold, keep, count):
    cdef NmsTask task = nms_task(boxes, scores, threshold, keep, count)
    cdef int threads = torch.get_num_threads()
    with nogil:
        kernels.nms(task, threads)


def proposals(logits, deltas, anchor_shapes, strides, image_sizes, pre_nms, threshold, min_size, outputs):
    cdef ProposalTask task = proposal_task(
        logits, deltas, anchor_shapes, strides, image_sizes, pre_nms, threshold, min_size, outputs
    )
    cdef int threads = torch.get_num_threads()
    with nogil:
        kernels.proposals(task, threads)


cdef DeformTask deform_task(input, offset, weight, stride, padding) except *:
    cdef DeformTask task
    task.images, task.height, task.width, task.channels = [length(side) for side in input.shape]
    _, task.out_height, task.out_width, _ = [length(side) for side in offset.shape]
    task.out_channels, rows, columns, _ = [length(side) for side in weight.shape]
    task.kernel = (rows, columns)
    task.stride = stride
    task.padding = padding
    task.input = floats(input, tuple(input.shape))
    task.offset = floats(offset, (task.images, task.out_height, task.out_width, 2 * rows * columns))
    task.weight = floats(weight, (task.out_channels, rows, columns, task.channels))
    return task


def deform_forward(input, offset, weight, stride, padding, bias, output):
    cdef DeformTask task = deform_task(input, offset, weight, stride, padding)
    cdef const float* biases = floats(bias, (task.out_channels,))
    cdef float* result = floats(output, (task.images, task.out_height, task.out_width, task.out_channels))
    cdef int threads = torch.get_num_threads()
    with nogil:
        kernels.deform_forward(task, biases, result, threads)


def deform_backward(input, offset, weight, stride, padding, grad_output, grad_input, grad_offset, grad_weight):
    cdef DeformTask task = deform_task(input, offset, weight, stride, padding)
    cdef const float* grad = floats(grad_output, (task.images, task.out_height, task.out_width, task.out_channels))
    cdef DeformGradients grads
    grads.input = floats(grad_input, tuple(input.shape))
    grads.offset = floats(grad_offset, tuple(offset.shape))
    grads.weight = floats(grad_weight, tuple(weight.shape))
    cdef int threads = torch.get_num_threads()
    with nogil:
        kernels.deform_backward(task, grad, grads, threads)


def roi_align(levels, strides, boxes, image_index, inclusive, crops, bint backward):
    """Fills `crops` from `levels`, or, `backward`, the gradients `levels` from the gradient `crops`."""
    cdef RoiAlignTask task
    cdef FeatureMap level
    task.images, task.inclusive = length(levels[0].shape[0]), inclusive
    task.count, task.size, _, task.channels = [length(side) for side in crops.shape]
    for values, stride in zip(levels, strides, strict=True):
        level.height, level.width, level.stride = length(values.shape[1]), length(values.shape[2]), stride
        level.values = floats(values, (task.images, level.height, level.width, task.channels))
        task.levels.push_back(level)
    task.boxes = <Box*>floats(boxes, (task.count, 4))
    task.image_index = longs(image_index, (task.count,))
    task.crops = floats(crops, (task.count, task.size, task.size, task.channels))
    cdef int threads = torch.get_num_threads()
    with nogil:
        if backward:
            kernels.roi_align_backward(task, threads)
        else:
            kernels.roi_align_forward(task, threads)


def cross_entropy(logits, labels, gradient):
    """Fills `gradient` and returns the loss."""
    cdef CrossEntropyTask task
    task.height, task.width, task.classes = [length(side) for side in logits.shape]
    task.label_height, task.label_width = [length(side) for side in labels.shape]
    task.logits = floats(logits, tuple(logits.shape))
    task.labels = longs(labels, tuple(labels.shape))
    task.gradient = floats(gradient, tuple(logits.shape))
    cdef int threads = torch.get_num_threads()
    cdef double loss
    with nogil:
        loss = kernels.cross_entropy(task, threads)
    return loss
