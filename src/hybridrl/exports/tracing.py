"""An array type that records the NumPy operations applied to it as ONNX nodes.

Tracing a policy's `choose` yields its graph, so no arithmetic is implemented twice. Each array carries two
example arrays with different row counts. NumPy infers every shape and dtype from them, and the axis on which
they differ is the batch axis.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hybridrl.exports.graph import Graph

_EXAMPLE_ROW_COUNTS = (2, 3)
_MAX_INDEX = np.iinfo(np.int64).max

_UFUNCS = {
    "absolute": "Abs",
    "add": "Add",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "divide": "Div",
    "equal": "Equal",
    "exp": "Exp",
    "floor": "Floor",
    "floor_divide": "Div",  # Correct for non-negative integers only, such as indices.
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "invert": "Not",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "log": "Log",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "power": "Pow",
    "remainder": "Mod",
    "rint": "Round",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
}


class UntraceableError(TypeError):
    """The traced code used an operation that has no ONNX translation here."""


class _BatchLength(NamedTuple):
    """The batch size of each example. It is not an integer, so traced code cannot depend on its value."""

    lengths: tuple[int, ...]


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, graph: Graph, name: str, examples: Sequence[np.ndarray]):
        self.graph, self.name, self.examples = graph, name, examples
        self.dtype, self.ndim = examples[0].dtype, examples[0].ndim
        lengths = zip(*(example.shape for example in examples), strict=True)
        self.shape: tuple[Any, ...] = tuple(n[0] if n[0] == n[1] else _BatchLength(n) for n in lengths)

    @classmethod
    def create_input(
        cls, graph: Graph, name: str, dtype: Any, shape: Sequence[int], default: Any = None
    ) -> TracedArray:
        """Add a batched input. With a `default` it is optional, and a single row is broadcast."""
        if default is None:
            graph.add_input(name, dtype, ("batch", *shape))
        else:
            graph.add_input(name, dtype, (f"{name}_batch", *shape), np.full((1, *shape), default, dtype))
        return cls(graph, name, [np.zeros((rows, *shape), dtype) for rows in _EXAMPLE_ROW_COUNTS])

    def __array_namespace__(self) -> _Namespace:
        return _Namespace()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return getattr(_Namespace(), function.__name__)(*args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> TracedArray:
        if method == "reduce":
            return self._reduce(ufunc, options.get("axis", 0), options.get("keepdims", False))
        options.pop("out", None)  # `x += y` binds x to the result.
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            raise UntraceableError(f"numpy.{ufunc.__name__}")
        examples = _apply_to_examples(ufunc, *operands)
        is_predicate = examples[0].dtype == bool
        compute_dtype = _get_compute_dtype(_get_common_dtype(operands) if is_predicate else examples[0].dtype)
        name = self.graph.add_node(
            _UFUNCS[ufunc.__name__], *(_get_tensor_name(self.graph, x, compute_dtype) for x in operands)
        )
        return _wrap_result(self.graph, name, bool if is_predicate else compute_dtype, examples)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise UntraceableError("the conversion of an array to Python values (if, len, float, numpy.asarray)")

    __bool__ = __len__ = __index__ = __float__ = __array__

    def __iter__(self) -> Iterator[TracedArray]:
        return (self[index] for index in range(self.shape[0]))

    def __getitem__(self, key: Any) -> TracedArray:
        key = key if isinstance(key, tuple) else (key,)
        if sum(np.ndim(index) > 0 for index in key) > 1:
            raise UntraceableError("indexing with several index arrays")
        graph, name, axis = self.graph, self.name, 0
        for index in key:
            if index is Ellipsis:
                axis += self.ndim - sum(item is not None and item is not Ellipsis for item in key)
            elif index is None:
                name, axis = graph.add_node("Unsqueeze", name, graph.add_constant([axis])), axis + 1
            elif isinstance(index, slice):
                if index != slice(None):
                    stop = _MAX_INDEX if index.stop is None else index.stop
                    bounds = (index.start or 0, stop, axis, index.step or 1)
                    name = graph.add_node("Slice", name, *(graph.add_constant([bound]) for bound in bounds))
                axis += 1
            else:
                name = graph.add_node("Gather", name, graph.add_constant(index), axis=axis)
                axis += np.ndim(index)
        return TracedArray(graph, name, [example[key] for example in self.examples])

    def astype(self, dtype: Any, copy: bool = True) -> TracedArray:
        examples = _apply_to_examples(lambda x: x.astype(dtype), self)
        return TracedArray(self.graph, _get_tensor_name(self.graph, self, dtype), examples)

    def reshape(self, *shape: Any) -> TracedArray:
        shape = shape[0] if type(shape[0]) in (tuple, list) else shape
        result = TracedArray(
            self.graph, self.name, _apply_to_examples(lambda x, *lengths: x.reshape(lengths), self, *shape)
        )
        if result.shape != self.shape:
            target = [-1 if isinstance(length, _BatchLength) else length for length in result.shape]
            result.name = self.graph.add_node("Reshape", self.name, self.graph.add_constant(target))
        return result

    def transpose(self, *axes: Any) -> TracedArray:
        axes = normalize_axis_tuple(np.ravel(axes).tolist() or range(self.ndim)[::-1], self.ndim)
        name = self.graph.add_node("Transpose", self.name, perm=axes)
        return TracedArray(self.graph, name, _apply_to_examples(lambda x: x.transpose(axes), self))

    T = property(transpose)

    def copy(self) -> TracedArray:
        return self

    def clip(self, low: Any, high: Any) -> Any:
        bounded_below = np.maximum(self, low)
        return np.minimum(bounded_below, high)

    def sum(self, axis: Any = None, keepdims: bool = False) -> TracedArray:
        return self._reduce(np.add, axis, keepdims)

    def mean(self, axis: Any, keepdims: bool = False) -> Any:
        count = math.prod(self.shape[index] for index in normalize_axis_tuple(axis, self.ndim))
        return self.sum(axis, keepdims) / count

    def max(self, axis: Any = None, keepdims: bool = False) -> TracedArray:
        return self._reduce(np.maximum, axis, keepdims)

    def any(self, axis: Any = None, keepdims: bool = False) -> Any:
        return self.astype(np.float32).sum(axis, keepdims) > 0

    def argmax(self, axis: int) -> TracedArray:
        name = self.graph.add_node("ArgMax", self.name, axis=axis % self.ndim, keepdims=0)
        return TracedArray(self.graph, name, _apply_to_examples(lambda x: x.argmax(axis), self))

    def _reduce(self, ufunc: np.ufunc, axis: Any, keepdims: bool = False) -> TracedArray:
        examples = _apply_to_examples(lambda x: ufunc.reduce(x, axis, keepdims=keepdims), self)
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        graph, compute_dtype = self.graph, _get_compute_dtype(examples[0].dtype)
        values = _get_tensor_name(graph, self, compute_dtype)
        if ufunc is np.add:
            name = graph.add_node("ReduceSum", values, graph.add_constant(axes), keepdims=int(keepdims))
        elif ufunc is np.maximum:
            name = graph.add_node("ReduceMax", values, axes=axes, keepdims=int(keepdims))
        else:
            raise UntraceableError(f"numpy.{ufunc.__name__}.reduce")
        return _wrap_result(graph, name, compute_dtype, examples)


class _Namespace:
    """NumPy's functions, for traced arrays."""

    def __getattr__(self, name: str) -> Any:
        if isinstance(attribute := getattr(np, name, None), np.ufunc | type):
            return attribute
        if hasattr(TracedArray, name):
            return getattr(TracedArray, name)
        raise UntraceableError(f"numpy.{name}")

    def where(self, condition: Any, if_true: Any, if_false: Any) -> TracedArray:
        graph = _get_graph(condition, if_true, if_false)
        examples = _apply_to_examples(np.where, condition, if_true, if_false)
        compute_dtype = _get_compute_dtype(np.promote_types(examples[0].dtype, np.int8))
        branches = (_get_tensor_name(graph, operand, compute_dtype) for operand in (if_true, if_false))
        name = graph.add_node("Where", _get_tensor_name(graph, condition, bool), *branches)
        return _wrap_result(graph, name, compute_dtype, examples)

    def concatenate(self, arrays: Sequence[Any], axis: int = 0) -> TracedArray:
        graph = _get_graph(*arrays)
        examples = _apply_to_examples(lambda *xs: np.concatenate(xs, axis), *arrays)
        names = (_get_tensor_name(graph, array, examples[0].dtype) for array in arrays)
        return TracedArray(graph, graph.add_node("Concat", *names, axis=axis), examples)

    def stack(self, arrays: Sequence[TracedArray], axis: int = 0) -> TracedArray:
        axis %= arrays[0].ndim + 1
        return self.concatenate([array[*[slice(None)] * axis, None] for array in arrays], axis)

    def pad(self, array: TracedArray, widths: Sequence[tuple[int, int]]) -> TracedArray:
        name = array.graph.add_node("Pad", array.name, array.graph.add_constant(np.transpose(widths).ravel()))
        return TracedArray(array.graph, name, _apply_to_examples(lambda x: np.pad(x, widths), array))

    def take(self, table: Any, indices: Any, axis: int) -> TracedArray:
        graph = _get_graph(table, indices)
        names = _get_tensor_name(graph, table, table.dtype), _get_tensor_name(graph, indices, np.int64)
        examples = _apply_to_examples(lambda x, index: np.take(x, index, axis, mode="clip"), table, indices)
        return TracedArray(graph, graph.add_node("Gather", *names, axis=axis), examples)

    def searchsorted(self, sorted_values: np.ndarray, values: TracedArray) -> Any:
        """A binary search over integers, unrolled."""
        bits = len(sorted_values).bit_length()
        padded = np.pad(sorted_values, (0, 2**bits - len(sorted_values)), constant_values=_MAX_INDEX)
        indices = values * 0
        for stride in (2**bit for bit in reversed(range(bits))):
            indices = indices + stride * (self.take(padded, indices + (stride - 1), axis=0) < values)
        return indices

    def unravel_index(self, indices: TracedArray, shape: Sequence[int]) -> tuple[Any, ...]:
        return tuple(indices // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape))


def select_case(
    indices: TracedArray, case_count: int, trace_case: Callable[[int], TracedArray]
) -> TracedArray:
    """Return `trace_case(index)` for each row. A binary tree of `If` nodes runs only the cases in use."""
    graph = indices.graph

    def trace_range(first: int, stop: int) -> Any:
        if stop - first == 1:
            return trace_case(first)
        middle = (first + stop) // 2
        lower, upper = trace_range_if_used(first, middle), trace_range_if_used(middle, stop)
        return np.where((indices < middle).reshape(-1, *[1] * (lower.ndim - 1)), lower, upper)

    def trace_range_if_used(first: int, stop: int) -> Any:
        is_used = ((indices >= first) & (indices < stop)).any()
        with graph.capture_nodes() as nodes:
            result = trace_range(first, stop)
        default = np.zeros_like(result.examples[0][:1])
        name = graph.add_conditional(is_used.name, nodes, result.name, default)
        return TracedArray(graph, name, result.examples)

    return trace_range(0, case_count)


def repeat_row(row: np.ndarray, like: TracedArray) -> TracedArray:
    """Repeat the constant `row`, whose leading axis has length 1, to the batch size of `like`."""
    graph = like.graph
    row_count = graph.add_node("Gather", graph.add_node("Shape", like.name), graph.add_constant([0]))
    shape = graph.add_node("Concat", row_count, graph.add_constant(row.shape[1:]), axis=0)
    name = graph.add_node("Expand", graph.add_constant(row, row.dtype), shape)
    return TracedArray(graph, name, [np.repeat(row, len(example), axis=0) for example in like.examples])


def _apply_to_examples(function: Callable[..., Any], *operands: Any) -> list[np.ndarray]:
    def get_example(operand: Any, index: int) -> Any:
        if isinstance(operand, _BatchLength):
            return operand.lengths[index]
        return operand.examples[index] if isinstance(operand, TracedArray) else operand

    with np.errstate(all="ignore"):  # Only their shapes and types matter.
        return [np.asarray(function(*(get_example(x, index) for x in operands))) for index in range(2)]


def _get_common_dtype(operands: Sequence[Any]) -> np.dtype:
    return np.result_type(*(x.dtype if isinstance(x, TracedArray) else x for x in operands))


def _get_compute_dtype(dtype: np.dtype) -> np.dtype:
    """Widen `dtype`, because runtimes have few kernels for narrow types."""
    return np.dtype(np.int64) if dtype.kind in "iu" else np.dtype(np.float32) if dtype == "float16" else dtype


def _get_tensor_name(graph: Graph, operand: Any, dtype: Any) -> str:
    if isinstance(operand, TracedArray):
        return graph.add_cast(operand.name, operand.dtype, dtype)
    return graph.add_constant(operand, dtype)


def _wrap_result(graph: Graph, name: str, compute_dtype: Any, examples: list[np.ndarray]) -> TracedArray:
    return TracedArray(graph, graph.add_cast(name, compute_dtype, examples[0].dtype), examples)


def _get_graph(*operands: Any) -> Graph:
    return next(operand.graph for operand in operands if isinstance(operand, TracedArray))
