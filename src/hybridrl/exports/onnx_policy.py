"""Convert a policy to an ONNX model that maps raw observations to the environment's actions."""

import json
from typing import Any

import numpy as np
import onnx

from hybridrl.acting.policy_state import restart_rows
from hybridrl.core.errors import InputError, describe_error
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.spaces import SpaceLeaf
from hybridrl.exports.graph import Graph
from hybridrl.exports.tracing import TracedArray, UntraceableError, repeat_row, select_case
from hybridrl.runs.storage.saved_policy import SavedPolicy, sanitize_origin

ONNX_FORMAT = 1


def get_input_name(part: SpaceLeaf) -> str:
    return f"observation.{part.name}" if part.path else "observation"


def get_horizon(policy: SavedPolicy) -> int:
    """Return the number of steps that a stateless `policy` distinguishes."""
    return getattr(policy.model, "horizon", 1)


def convert_to_onnx(policy: SavedPolicy) -> onnx.ModelProto:
    graph = Graph()
    try:
        outputs = _trace_policy(policy, graph)
    except UntraceableError as error:
        raise InputError(f"This policy cannot be exported: there is no ONNX form of {error}.") from error
    except Exception as error:  # A user's policy may pass a traced array to any library.
        raise InputError(
            f"This policy cannot be exported: only NumPy code can be traced, and tracing raised "
            f"{describe_error(error)}"
        ) from error
    for name, output in outputs.items():
        graph.add_output(name, output.name, output.dtype, ("batch", *output.shape[1:]))
    model = graph.build_model()
    description = {
        "format_version": ONNX_FORMAT,
        **policy.spaces.to_json(),
        "origin": sanitize_origin(policy.origin),
    }
    onnx.helper.set_model_props(model, {"hybridrl": json.dumps(description)})
    return model


def _trace_policy(policy: SavedPolicy, graph: Graph) -> dict[str, TracedArray]:
    """Add the inputs and operations of `policy` to `graph`, and return the outputs by name."""
    model: Any = policy.model
    spaces, horizon, rng = policy.spaces, get_horizon(policy), np.random.default_rng(0)
    (action_part,) = spaces.action.leaves
    observations: dict[str, Any] = {
        part.name: TracedArray.create_input(graph, get_input_name(part), part.dtype, part.shape)
        for part in spaces.observation.leaves
    }
    first_part, masks = next(iter(observations.values())), None
    if spaces.action.is_discrete:
        mask_input = TracedArray.create_input(graph, "mask", bool, (spaces.action.count,), default=True)
        masks = mask_input | repeat_row(np.zeros((1, 1), bool), first_part)

    def convert_output(output: Any, dtype: Any) -> TracedArray:
        # An output that depends on no input, such as the action of an unfitted step, is not traced.
        return (output if isinstance(output, TracedArray) else repeat_row(output, first_part)).astype(dtype)

    def trace_step(step: int) -> TracedArray:
        actions = model.choose(PolicyInput(observations, np.array([step]), masks), rng)
        return convert_output(actions, action_part.dtype)

    if not policy.is_stateful:
        if horizon == 1:
            return {"action": trace_step(0)}
        step_input = TracedArray.create_input(graph, "step", np.int64, (), default=0)
        return {"action": select_case(step_input.clip(0, horizon - 1), horizon, trace_step)}

    # These inputs have no defaults, so that omitting one is an error and not a policy without memory.
    steps: Any = TracedArray.create_input(graph, "step", np.int64, ())
    initial_state = model.create_state(1)
    state_inputs: dict[str, Any] = {
        name: TracedArray.create_input(graph, f"state.{name}", values.dtype, values.shape[1:])
        for name, values in initial_state.items()
    }
    state = restart_rows(initial_state, state_inputs, steps == 0)
    actions, next_state = model.choose_with_state(PolicyInput(observations, steps, masks), state, rng)
    return {"action": convert_output(actions, action_part.dtype)} | {
        f"next_state.{name}": convert_output(next_state[name], values.dtype)
        for name, values in initial_state.items()
    }
