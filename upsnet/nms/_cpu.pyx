"""The binding of lib/cpu/. Each function fills the output tensors that it is given, on torch's number of threads."""

from libc.stdint cimport int8_t
from libcpp.string cimport string
from libcpp.vector cimport vector

import sys

include "tasks.pxi"


cdef extern from "cpu/kernels.h" namespace "upsnet::cpu" nogil:
    cdef struct ConvShape:
        int images, height, width, channels, out_channels

    cdef cppclass DeformTask(DeformShape):
        const float* input
        const float* offset
        const float* weight
        int out_channels

    cdef struct DeformGradients:
        float* input
        float* offset
        float* weight

    cdef struct CrossEntropyTask:
        const float* logits
        const int64_t* labels
        int height, width, classes, label_height, label_width
        float* gradient

    cdef struct DequantiseTask:
        int rows, width
        float* sums
        const float* row_steps
        const float* column_steps
        const float* bias
        const float* onto
        bint gelu

    cdef cppclass Kernels:
        void nms(const NmsTask&, int) except +
        void proposals(const ProposalTask&, int) except +
        void deform_forward(const DeformTask&, const float*, float*, int) except +
        void deform_backward(const DeformTask&, const float*, const DeformGradients&, int) except +
        void roi_align_forward(const RoiAlignTask&, int) except +
        void roi_align_backward(const RoiAlignTask&, int) except +
        double cross_entropy(const CrossEntropyTask&, int) except +
        void fuse(const FusionTask&, int) except +
        void conv3x3(const ConvShape&, const float*, const float*, const float*, float*, int) except +
        void conv3x3_weight_gradient(const ConvShape&, const float*, const float*, float*, int) except +
        void conv1x1(const ConvShape&, const float*, const float*, const float*, float*, int) except +
        void quantise(int, int, const float*, int8_t*, float*, int) except +
        void dequantise(const DequantiseTask&, int) except +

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
    cdef int threads = thread_count()
    with nogil:
        kernels.nms(task, threads)


def proposals(logits, deltas, anchor_shapes, strides, image_sizes, pre_nms, threshold, min_size, outputs):
    cdef ProposalTask task = proposal_task(
        logits, deltas, anchor_shapes, strides, image_sizes, pre_nms, threshold, min_size, outputs
    )
    cdef int threads = thread_count()
    with nogil:
        kernels.proposals(task, threads)


cdef DeformTask deform_task(input, offset, weight, stride, padding) except *:
    cdef DeformTask task
    task.out_channels, rows, columns, _ = [length(side) for side in weight.shape]
    task.offset = deform_shape(&task, input, offset, (rows, columns), stride, padding)
    task.input = floats(input, tuple(input.shape))
    task.weight = floats(weight, (task.out_channels, rows, columns, task.channels))
    return task


def deform_forward(input, offset, weight, stride, padding, bias, output):
    cdef DeformTask task = deform_task(input, offset, weight, stride, padding)
    cdef const float* biases = floats(bias, (task.out_channels,))
    cdef float* result = floats(output, (task.images, task.out_height, task.out_width, task.out_channels))
    cdef int threads = thread_count()
    with nogil:
        kernels.deform_forward(task, biases, result, threads)


def deform_backward(input, offset, weight, stride, padding, grad_output, grad_input, grad_offset, grad_weight):
    cdef DeformTask task = deform_task(input, offset, weight, stride, padding)
    cdef const float* grad = floats(grad_output, (task.images, task.out_height, task.out_width, task.out_channels))
    cdef DeformGradients grads
    grads.input = floats(grad_input, tuple(input.shape))
    grads.offset = floats(grad_offset, tuple(offset.shape))
    grads.weight = floats(grad_weight, tuple(weight.shape))
    cdef int threads = thread_count()
    with nogil:
        kernels.deform_backward(task, grad, grads, threads)


def roi_align(levels, strides, boxes, image_index, inclusive, crops, bint backward):
    """Fills `crops` from `levels`, or, `backward`, the gradients `levels` from the gradient `crops`."""
    cdef RoiAlignTask task = roi_align_task(
        levels, "float32", strides, boxes, image_index, inclusive, crops, "float32"
    )
    cdef int threads = thread_count()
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
    cdef int threads = thread_count()
    cdef double loss
    with nogil:
        loss = kernels.cross_entropy(task, threads)
    return loss


def fuse(semantic, instances, rule, outputs):
    cdef FusionTask task = fusion_task(semantic, instances, rule, outputs)
    cdef int threads = thread_count()
    with nogil:
        kernels.fuse(task, threads)


cdef ConvShape conv_shape(input, output) except *:
    cdef ConvShape shape
    shape.images, shape.height, shape.width, shape.channels = [length(side) for side in input.shape]
    shape.out_channels = length(output.shape[3])
    if not shape.channels or not shape.out_channels:
        raise ValueError("a kernel needs at least one channel in and out")
    return shape


def conv1x1(input, weight, bias, output):
    cdef ConvShape shape = conv_shape(input, output)
    cdef const float* source = floats(input, tuple(input.shape))
    cdef const float* filters = floats(weight, (shape.out_channels, shape.channels))
    cdef const float* biases = floats(bias, (shape.out_channels,))
    cdef float* result = floats(output, (*input.shape[:3], shape.out_channels))
    cdef int threads = thread_count()
    with nogil:
        kernels.conv1x1(shape, source, filters, biases, result, threads)


def conv3x3(input, weight, bias, output):
    cdef ConvShape shape = conv_shape(input, output)
    cdef const float* source = floats(input, tuple(input.shape))
    cdef const float* filters = floats(weight, (3, 3, shape.channels, shape.out_channels))
    cdef const float* biases = floats(bias, (shape.out_channels,))
    cdef float* result = floats(output, (*input.shape[:3], shape.out_channels))
    cdef int threads = thread_count()
    with nogil:
        kernels.conv3x3(shape, source, filters, biases, result, threads)


def conv3x3_weight_gradient(input, grad_output, grad_weight):
    cdef ConvShape shape = conv_shape(input, grad_output)
    cdef const float* source = floats(input, tuple(input.shape))
    cdef const float* grad = floats(grad_output, (*input.shape[:3], shape.out_channels))
    cdef float* result = floats(grad_weight, (shape.out_channels, 3, 3, shape.channels))
    cdef int threads = thread_count()
    with nogil:
        kernels.conv3x3_weight_gradient(shape, source, grad, result, threads)


cdef int row_width(matrix) except -1:
    if matrix.shape[1] % 16:
        raise ValueError(f"an int8 kernel takes rows of a multiple of 16 values, and got {matrix.shape[1]}")
    return length(matrix.shape[1])


def quantise(values, integers, steps):
    cdef int rows = length(values.shape[0]), width = row_width(values), threads = thread_count()
    cdef const float* source = floats(values, (rows, width))
    cdef int8_t* rounded = <int8_t*>address(integers, "int8", (rows, width))
    cdef float* row_steps = floats(steps, (rows,))
    with nogil:
        kernels.quantise(rows, width, source, rounded, row_steps, threads)


def dequantise(sums, row_steps, column_steps, bias, gelu, onto):
    """Overwrites the int32 `sums` with float32 values."""
    cdef DequantiseTask task
    task.rows, task.width, task.gelu = length(sums.shape[0]), row_width(sums), gelu
    task.sums = <float*>address(sums, "int32", (task.rows, task.width))
    task.row_steps = floats(row_steps, (task.rows,))
    task.column_steps, task.bias = floats(column_steps, (task.width,)), floats(bias, (task.width,))
    task.onto = <float*>NULL if onto is None else floats(onto, (task.rows, task.width))
    cdef int threads = thread_count()
    with nogil:
        kernels.dequantise(task, threads)


cdef int thread_count() except -1:
    """Torch's number, or one in a program that does not use torch."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if hasattr(torch, "get_num_threads") else 1
