"""Several epochs of Adam over one iteration's rows, in one compiled call with fixed shapes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from hybridrl.core.errors import DivergenceError
from hybridrl.nets.compilation import CachedJitFunction
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array
from hybridrl.nets.optimization import apply_gradient_step

Loss = Callable[[Weights, Any, Any], Array]  # Of parameters, a minibatch and constants. Must be hashable.

_MAX_GRADIENT_NORM = 0.5


def init_optimizer_state(optimizer: optax.GradientTransformation, params: Weights) -> Any:
    """Return the initial state of `optimizer` in NumPy. JAX would compile a program for each shape."""
    shapes = jax.eval_shape(optimizer.init, params)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


class EpochTrainState(NamedTuple):
    """A network's parameters, Adam's state, and the number of gradient steps taken."""

    weights: Weights
    optimizer_state: Any
    updates: int = 0

    @classmethod
    def create(cls, params: Weights) -> EpochTrainState:
        """Return the state of `params` before the first gradient step."""
        return cls(params, init_optimizer_state(_create_optimizer(1.0), params))


class Epochs(NamedTuple):
    """The minibatch schedule of one iteration.

    Args:
        epoch_count: The number of epochs, which may be fractional.
        batch_size: The rows of each minibatch.
        iteration_rows: The data is padded to a multiple of this, so that the compiled shapes do not change.
    """

    epoch_count: float
    batch_size: int
    iteration_rows: int

    def fit(
        self,
        loss: Loss,
        state: EpochTrainState,
        rows: Any,
        constants: Any,
        learning_rate: float,
        rng: np.random.Generator,
    ) -> EpochTrainState:
        """Return the state after Adam, with gradient clipping, on shuffled minibatches.

        Args:
            loss: A hashable function. `loss(params, minibatch, constants)` returns a scalar.
            state: The parameters and the optimizer state to start from.
            rows: A pytree of arrays whose first axis is the row. Padding is never sampled.
            constants: A pytree that is passed to `loss` unchanged.
            learning_rate: Adam's learning rate.
            rng: The source of the shuffles.
        """
        row_count = len(jax.tree.leaves(rows)[0])
        # An `Agent` may pass more.
        padded_count = self.iteration_rows * math.ceil(row_count / self.iteration_rows)
        update_count, max_update_count = (
            math.ceil(self.epoch_count * count / self.batch_size) for count in (row_count, padded_count)
        )
        permutations = [
            rng.permutation(row_count) for _ in range(math.ceil(update_count * self.batch_size / row_count))
        ]
        indices = np.resize(np.concatenate(permutations), (max_update_count, self.batch_size))
        rows = jax.tree.map(lambda array: np.resize(array, (padded_count, *array.shape[1:])), rows)
        params, optimizer_state = _run_updates(
            loss, state[:2], rows, constants, indices, update_count, learning_rate
        )
        params = jax.tree.map(np.asarray, params)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(params)):
            raise DivergenceError("A network diverged: its parameters are not finite. Lower learning_rate.")
        return EpochTrainState(params, optimizer_state, state.updates + update_count)


def map_in_chunks(function: Callable[[Any], Any], rows: Any, chunk_size: int = 256) -> Any:
    """Apply a row-wise function in chunks, to bound the memory of its intermediate arrays.

    Args:
        function: Maps a pytree of arrays to another, row by row.
        rows: A pytree of arrays whose first axis is the row.
        chunk_size: The maximum number of rows in one call.
    """
    starts = range(0, len(jax.tree.leaves(rows)[0]), chunk_size)
    outputs = [
        function(jax.tree.map(lambda array, start=start: array[start : start + chunk_size], rows))
        for start in starts
    ]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *outputs)


def _create_optimizer(learning_rate: Array) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adam(learning_rate, eps=1e-5))


@CachedJitFunction
def _run_updates(
    loss: Loss,
    initial: Any,
    rows: Any,
    constants: Any,
    indices: Array,
    update_count: Array,
    learning_rate: Array,
) -> tuple[Weights, Any]:
    def run_step(index: Array, carry: Any) -> Any:
        batch = jax.tree.map(lambda array: array[indices[index]], rows)
        return apply_gradient_step(
            _create_optimizer(learning_rate), lambda params: (loss(params, batch, constants), None), *carry
        )[:2]

    return jax.lax.fori_loop(0, update_count, run_step, initial)
