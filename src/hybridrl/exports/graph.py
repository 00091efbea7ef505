"""An ONNX graph under construction."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The versions of ONNX 1.8, from 2020. The `onnx` package defaults to its newest, which few runtimes load.
OPSET, IR_VERSION = 13, 7

Shape = Sequence[int | str | None]


class Graph:
    """Tensors are identified by name. A method that adds a tensor returns its name."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []
        self._constants: dict[tuple[Any, ...], str] = {}
        self._node_ids = itertools.count()

    def add_input(self, name: str, dtype: Any, shape: Shape, default: np.ndarray | None = None) -> None:
        self._inputs.append(_declare_tensor(name, dtype, shape))
        if default is not None:
            self._initializers.append(numpy_helper.from_array(default, name))

    def add_constant(self, value: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = f"constant_{next(self._node_ids)}"
            self._initializers.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}_{next(self._node_ids)}"
        # ONNX Runtime before 1.22 fails to load some graphs whose nodes have no names.
        self._nodes.append(helper.make_node(operator, inputs, [output], name=output, **attributes))
        return output

    def add_cast(self, name: str, source: Any, target: Any) -> str:
        return (
            name if np.dtype(source) == target else self.add_node("Cast", name, to=_get_element_type(target))
        )

    @contextlib.contextmanager
    def capture_nodes(self) -> Iterator[list[onnx.NodeProto]]:
        """Collect new nodes in the yielded list, for a subgraph, instead of adding them to the graph."""
        outer_nodes, self._nodes = self._nodes, []
        try:
            yield self._nodes
        finally:
            self._nodes = outer_nodes

    def add_conditional(
        self, condition: str, nodes: list[onnx.NodeProto], result: str, default: np.ndarray
    ) -> str:
        """Add an `If` node: `result`, computed by `nodes`, if the scalar `condition` holds, or `default`."""

        def build_branch(nodes: list[onnx.NodeProto], result: str) -> onnx.GraphProto:
            with self.capture_nodes() as output_nodes:
                output = self.add_node("Identity", result)  # A subgraph must produce its own output.
            shape = (None, *default.shape[1:])
            return helper.make_graph(
                nodes + output_nodes, output, [], [_declare_tensor(output, default.dtype, shape)]
            )

        else_branch = build_branch([], self.add_constant(default, default.dtype))
        return self.add_node(
            "If", condition, then_branch=build_branch(nodes, result), else_branch=else_branch
        )

    def add_output(self, name: str, source_name: str, dtype: Any, shape: Shape) -> None:
        self._nodes.append(helper.make_node("Identity", [source_name], [name], name=name))
        self._outputs.append(_declare_tensor(name, dtype, shape))

    def build_model(self) -> onnx.ModelProto:
        graph = helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, self._initializers)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="hybridrl")


def _declare_tensor(name: str, dtype: Any, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _get_element_type(dtype), shape)


def _get_element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
