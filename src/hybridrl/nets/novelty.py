"""The novelty in [0, 1] of each action at an observation, by distillation with one head for each action."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from hybridrl.core.spaces import ObservationDict, Space, select
from hybridrl.nets import layers
from hybridrl.nets.compilation import CachedJitFunction
from hybridrl.nets.distillation import (
    RndTarget,
    compute_prediction_errors,
    init_distillation,
    update_input_statistics,
)
from hybridrl.nets.encoder import Weights
from hybridrl.nets.epochs import Epochs, EpochTrainState, map_in_chunks
from hybridrl.nets.fourier_features import (
    RandomFourierFeatures,
    apply_fourier_features,
    init_fourier_features,
)
from hybridrl.nets.layers import Array
from hybridrl.nets.targets import value_of

ROWS_PER_UPDATE = 512

_HIDDEN_WIDTHS = (64, 32)
_HEAD_OUTPUT_SIZE = 8
_EPOCHS = Epochs(epoch_count=1, batch_size=64, iteration_rows=ROWS_PER_UPDATE)
_LEARNING_RATE = 2e-3
_TYPICAL_ERROR_BOUNDS = (1e-4, 0.25)  # Smaller errors are optimizer noise.
_MAX_NUMPY_ROWS = 64  # Up to this, NumPy is faster than dispatching a compiled call.


@CachedJitFunction
def _compute_errors(
    space: Space, predictor: Weights, target: RndTarget, observations: ObservationDict
) -> Array:
    return compute_prediction_errors(predictor, target, space, observations)


def normalize_errors(errors: np.ndarray, typical_error: float) -> np.ndarray:
    """Map `errors` to 0 up to `typical_error`, and to 1 from 1, about an untrained predictor's error."""
    return (1 - np.log(errors.clip(typical_error, 1)) / math.log(typical_error)) ** 2


@dataclass(frozen=True)
class _PredictorLoss:
    space: Space

    def __call__(self, predictor: Weights, rows: tuple[ObservationDict, Array], target: RndTarget) -> Array:
        observations, actions = rows
        return value_of(
            compute_prediction_errors(predictor, target, self.space, observations).T, actions
        ).mean()


class RndNoveltyModel(NamedTuple):
    """An RND predictor and its target, with one head for each discrete action."""

    fourier_features: dict[str, RandomFourierFeatures]
    space: Space  # After the Fourier features are applied.
    predictor: EpochTrainState
    target: RndTarget
    typical_error: float = _TYPICAL_ERROR_BOUNDS[1]  # A moving average of the error after each update.
    update_count: int = 0

    @classmethod
    def create(cls, space: Space, action_count: int, rng: np.random.Generator) -> RndNoveltyModel:
        """Return an untrained model for observations of `space` and `action_count` actions."""

        def add_heads(params: Weights) -> Weights:
            """The heads are stacked on a first axis, which the errors then have too."""
            head = layers.init(rng, _HIDDEN_WIDTHS[-1], action_count * _HEAD_OUTPUT_SIZE)
            stacked = {name: np.stack(np.hsplit(np.atleast_2d(head[name]), action_count)) for name in head}
            return params | {"head": stacked}

        fourier_features, space = init_fourier_features(rng, space)
        predictor, target = init_distillation(rng, space, _HIDDEN_WIDTHS)
        target = target._replace(target=add_heads(target.target))
        return cls(fourier_features, space, EpochTrainState.create(add_heads(predictor)), target)

    def update(
        self, observations: ObservationDict, actions: np.ndarray, rng: np.random.Generator
    ) -> RndNoveltyModel:
        """Return the model after one epoch on the first `ROWS_PER_UPDATE` rows. `actions` are zero-based."""
        observations, actions = select(observations, np.s_[:ROWS_PER_UPDATE]), actions[:ROWS_PER_UPDATE]
        fourier_features = {
            name: features.add_samples(observations[name]) for name, features in self.fourier_features.items()
        }
        rows = apply_fourier_features(fourier_features, observations), actions
        target = update_input_statistics(self.target, self.space, rows[0])
        predictor = _EPOCHS.fit(_PredictorLoss(self.space), self.predictor, rows, target, _LEARNING_RATE, rng)
        updated = self._replace(
            fourier_features=fourier_features,
            predictor=predictor,
            target=target,
            update_count=self.update_count + 1,
        )
        mean_error = float(value_of(updated.compute_errors(observations), actions).mean())
        typical_error = (self.typical_error + mean_error) / 2
        return updated._replace(typical_error=float(np.clip(typical_error, *_TYPICAL_ERROR_BOUNDS)))

    def compute_novelty(self, observations: ObservationDict) -> np.ndarray:
        """Return the (rows, actions) novelty, in [0, 1]."""
        return normalize_errors(self.compute_errors(observations), self.typical_error)

    def compute_errors(self, observations: ObservationDict) -> np.ndarray:
        observations = apply_fourier_features(self.fourier_features, observations)
        row_count = len(observations[self.space.leaves[0].name])
        networks = self.predictor.weights, self.target._replace(moments={})
        if row_count <= _MAX_NUMPY_ROWS:
            return compute_prediction_errors(*networks, self.space, observations).T
        # Chunks of one size, so that there is one compilation.
        padded = select(observations, np.arange(row_count + -row_count % ROWS_PER_UPDATE) % row_count)
        compiled = functools.partial(_compute_errors, self.space, *jax.device_put(networks))
        return map_in_chunks(lambda chunk: np.asarray(compiled(chunk)).T, padded, ROWS_PER_UPDATE)[:row_count]
