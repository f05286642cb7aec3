"""Writing ONNX by hand, with NumPy's operators and indexing.

ONNX Script's two ways do not serve here: its compiled functions cannot branch on a model's settings in plain Python,
and its builder's values have no indexing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET = 19  # the first with DeformConv
BOOL, INT32, INT64 = TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64
UINT8, FLOAT, DOUBLE = TensorProto.UINT8, TensorProto.FLOAT, TensorProto.DOUBLE

_END = np.iinfo(np.int64).max
_RESULT_TYPES = {
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), BOOL),
    **dict.fromkeys(("Shape", "Size", "NonZero", "NonMaxSuppression", "ArgMax"), INT64),
}


def _binary(operator: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        other = self.like(other)
        return self.graph.op(operator, *((other, self) if reflected else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. A number beside it takes its type, and `/` of integers rounds towards zero."""

    graph: Graph
    name: str
    dtype: int

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(name, True) for name in ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __mod__, __matmul__, __and__, __or__ = map(_binary, ("Mod", "MatMul", "And", "Or"))
    equals, minimum, maximum = map(_binary, ("Equal", "Min", "Max"))

    def __invert__(self) -> Value:
        return self.op("Not")

    def __getitem__(self, key: Any) -> Value:
        """Apply slices, new axes and indices. Unlike in NumPy, each tensor of indices acts on its own axis."""
        key = key if isinstance(key, tuple) else (key,)
        old_axes, result = [part for part in key if part is not None], self
        if slices := {
            axis: part for axis, part in enumerate(old_axes) if isinstance(part, slice) and part != slice(None)
        }:
            starts = self.graph.vector(*(0 if part.start is None else part.start for part in slices.values()))
            stops = self.graph.vector(*(_END if part.stop is None else part.stop for part in slices.values()))
            result = result.op("Slice", starts, stops, list(slices))
        for axis, part in reversed(list(enumerate(old_axes))):
            if not isinstance(part, slice):
                result = result.op("Gather", part, axis=axis)
        new_axes = [axis for axis, part in enumerate(part for part in key if not isinstance(part, int)) if part is None]
        return result.op("Unsqueeze", new_axes) if new_axes else result

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Apply an operator that takes this value first."""
        return self.graph.op(operator, self, *inputs, **attributes)

    def like(self, other: Any) -> Value:
        """Turn a number or an array into a constant of this value's type. A value stays as it is."""
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    def to(self, dtype: int) -> Value:
        return self if dtype == self.dtype else self.graph.op("Cast", self, dtype=dtype, to=dtype)

    def size(self, axis: int) -> Value:
        return self.op("Shape")[axis]

    def reshape(self, *shape: int | Value) -> Value:
        return self.op("Reshape", self.graph.vector(*shape))

    def permute(self, *axes: int) -> Value:
        return self.op("Transpose", perm=axes)

    def reduce(self, kind: str, *axes: int) -> Value:
        """Take the `Sum`, `Max` or `Min` over some axes, or else over all."""
        return self.op(f"Reduce{kind}", *([list(axes)] if axes else []), keepdims=0)

    def where(self, condition: Value, other: Any) -> Value:
        """Take this value where the condition holds, and `other` elsewhere."""
        return self.graph.op("Where", condition, self, self.like(other), dtype=self.dtype)

    def nonzero(self) -> Value:
        """Return the int64 [N] places of a vector that are true."""
        return self.op("NonZero").reshape(-1)

    def padded(self, count: int | Value, fill: float | Value = 0) -> Value:
        """Append `count` entries of `fill` to the first axis."""
        return self.op("Pad", self.graph.vector(0, count), self.like(fill), [0])

    def top(self, count: int) -> tuple[Value, Value]:
        """Return the largest entries along the last axis, and their indices. Of equal ones the earlier comes first."""
        values, indices = self.graph.node("TopK", [self, [count]], [self.dtype, INT64])
        return values, indices

    def described(self, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, self.dtype, shape)


class Graph:
    """Collects nodes, in the order of their making."""

    def __init__(self, prefix: str = "upsnet") -> None:
        """`prefix` starts the names of all new values."""
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[object, Value] = {}
        self._numbers = itertools.count()

    def input(self, name: str, dtype: int, shape: Sequence[int | str | None]) -> Value:
        value = Value(self, name, dtype)
        self._inputs.append(value.described(shape))
        return value

    def constant(self, content: Any, dtype: int | None = None) -> Value:
        """Add a constant. Unless `dtype` is given, Python's integers become int64 and its floats float32."""
        array = np.asarray(content, None if dtype is None else helper.tensor_dtype_to_np_dtype(dtype))
        array = array.astype(np.float32) if dtype is None and array.dtype == np.float64 else array
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            tensor = numpy_helper.from_array(array)
            self._constants[key] = self.op("Constant", dtype=tensor.data_type, value=tensor)
        return self._constants[key]

    def weight(self, array: np.ndarray) -> Value:
        """Add an array as an initialiser, which is where other tools look for weights."""
        value = self._fresh("weight", helper.np_dtype_to_tensor_dtype(array.dtype))
        self.weights.append(numpy_helper.from_array(array, value.name))
        return value

    def vector(self, *numbers: int | Value) -> Value:
        """Join N integers and scalars into an int64 [N] vector."""
        if not any(isinstance(number, Value) for number in numbers):
            return self.constant(numbers, INT64)
        return self.concat([n.reshape(1) if isinstance(n, Value) else self.constant([n]) for n in numbers])

    def concat(self, parts: Sequence[Value], axis: int = 0) -> Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def arange(self, count: int | Value) -> Value:
        return self.op("Range", 0, count, 1)

    def full(self, shape: Sequence[int | Value], fill: float, dtype: int) -> Value:
        return self.constant(fill, dtype).op("Expand", self.vector(*shape))

    def op(self, operator: str, *inputs: Any, dtype: int | None = None, **attributes: Any) -> Value:
        """Add an operator with one result, whose type is the first input's unless the operator or `dtype` says."""
        values = [self._as_value(each) for each in inputs]
        return self.node(operator, values, [dtype or _RESULT_TYPES.get(operator) or values[0].dtype], **attributes)[0]

    def node(self, operator: str, inputs: Sequence[Any], dtypes: Sequence[int], **attributes: Any) -> list[Value]:
        names = [self._as_value(each).name for each in inputs]
        results = [self._fresh(operator, dtype) for dtype in dtypes]
        self.nodes.append(helper.make_node(operator, names, [r.name for r in results], results[0].name, **attributes))
        return results

    def rename(self, value: Value, name: str) -> Value:
        self.nodes.append(helper.make_node("Identity", [value.name], [name], f"as_{name}"))
        return Value(self, name, value.dtype)

    def loop(
        self, count: Value, body: Callable[..., Sequence[Value]], state: Sequence[tuple[Value, int]] = ()
    ) -> list[Value]:
        """Run `body(step, *state)` at least once, `count` times in all. `state` gives each start with its rank.

        The body returns the next state, and then any values to collect. The result is the last state, and then those
        values, stacked.
        """
        step, go_on = self._fresh("step", INT64), self._fresh("go_on", BOOL)
        carried = [self._fresh("state", value.dtype) for value, _ in state]
        inputs = [step.described([]), go_on.described([])]
        inputs += [value.described([None] * rank) for value, (_, rank) in zip(carried, state, strict=True)]
        graph, dtypes = self._subgraph(lambda: [go_on, *body(step.reshape(), *carried)], inputs)
        return self.node("Loop", [count, True, *(value for value, _ in state)], dtypes[1:], body=graph)

    def branch(self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        """Return the result of one of two functions. The other is not run."""
        first, dtypes = self._subgraph(lambda: [then()], [])
        second, _ = self._subgraph(lambda: [otherwise()], [])
        return self.node("If", [condition], dtypes, then_branch=first, else_branch=second)[0]

    def model(self, outputs: dict[str, tuple[Value, Sequence[int | str | None] | None]]) -> onnx.ModelProto:
        """Return the finished model, with outputs of these names and shapes."""
        results = [self.rename(value, name).described(shape) for name, (value, shape) in outputs.items()]
        opsets = [helper.make_opsetid("", OPSET)]
        graph = helper.make_graph(self.nodes, "upsnet", self._inputs, results, self.weights)
        return helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))

    def _subgraph(
        self, build: Callable[[], Sequence[Value]], inputs: list[onnx.ValueInfoProto]
    ) -> tuple[onnx.GraphProto, list[int]]:
        outer, self.nodes, self._constants = (self.nodes, self._constants), [], {}
        results = [value.op("Identity") for value in build()]  # a subgraph's outputs must be made inside it
        graph = helper.make_graph(self.nodes, f"body_{next(self._numbers)}", inputs, [r.described() for r in results])
        self.nodes, self._constants = outer
        return graph, [result.dtype for result in results]

    def _as_value(self, content: Any) -> Value:
        return content if isinstance(content, Value) else self.constant(content)

    def _fresh(self, kind: str, dtype: int) -> Value:
        return Value(self, f"{self.prefix}/{kind}_{next(self._numbers)}", dtype)
