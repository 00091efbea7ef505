"""The novelty of each action at one time step: 1 with no relevant data, and 1/(1 + n) after n visits.

Every row counts once, whichever buffer it is from and whatever its weight in the regression.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import ObservationDict
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.nets.features import flatten
from hybridrl.oracles.oracle import Arrays, Model, Oracle
from hybridrl.oracles.tabular import Tabular, count_states, count_visits

_MAX_COVARIANCE_ENTRIES = 2**26  # Of all the inverse covariances, which every checkpoint stores.


class Novelty(Protocol):
    def compute_novelty(self, observations: ObservationDict) -> np.ndarray:
        """Return the (rows, actions) novelty, in [0, 1]."""


class NoveltyEstimator(ABC):
    """Constructed from `(oracle, horizon)`, which raises `InputError` for an unsupported task."""

    def update_state(self, state: Any, sources: MixedBuffer, rng: np.random.Generator) -> Any:
        """Return the estimator's `state` after one more iteration. It is None at first."""
        return None

    @abstractmethod
    def at_step(self, state: Any, oracle: Oracle, model: Model, rows: Transitions) -> Novelty:
        """Return the novelty function of one time step.

        Args:
            state: The estimator's state in this iteration.
            oracle: The learner's oracle.
            model: The model that was fitted to `rows`.
            rows: All the transitions of the time step.
        """


def get_default_bonus_kind(oracle: Oracle) -> str:
    """Return the `bonus_kind` that suits the features of `oracle`."""
    kinds = {"tabular": "counts", "linear": "elliptical", "latent": "elliptical"}
    return kinds.get(oracle.name, "distillation")


class Visits(NamedTuple):
    state_encoder: Tabular
    counts: Arrays  # As a tabular model.

    def compute_novelty(self, observations: ObservationDict) -> np.ndarray:
        return 1 / (1 + self.state_encoder.predict(self.counts, self.state_encoder.encode(observations)))


class CountEstimator(NoveltyEstimator):
    """u = 1 / (1 + n(s, a))"""

    def __init__(self, oracle: Oracle, horizon: int):
        if count_states(oracle.spaces.observation) == math.inf:
            raise InputError(
                "bonus_kind='counts' needs Discrete, MultiDiscrete or MultiBinary observations, and these "
                "hold a Box. Use 'elliptical' or 'distillation'."
            )
        self.state_encoder = Tabular(oracle.spaces, oracle.features, oracle.config)

    def at_step(self, state: None, oracle: Oracle, model: Model, rows: Transitions) -> Visits:
        states, space = self.state_encoder.encode(rows.observations), oracle.spaces.action
        return Visits(self.state_encoder, count_visits(states, space.index_of(rows.actions), space.count))


class Ellipses(NamedTuple):
    oracle: Oracle
    model: Model
    inverses: np.ndarray  # (actions, width, width)

    def compute_novelty(self, observations: ObservationDict) -> np.ndarray:
        features = _compute_unit_features(self.oracle, self.model, observations)
        return np.column_stack([((features @ inverse) * features).sum(1) for inverse in self.inverses])


class EllipticalEstimator(NoveltyEstimator):
    """u = φᵀ (I + Σ φᵢ φᵢᵀ)⁻¹ φ, over the rows that took the same action, with φ of length 1."""

    def __init__(self, oracle: Oracle, horizon: int):
        width = oracle.config.latent_states if oracle.name == "latent" else oracle.width
        if (entry_count := horizon * oracle.spaces.action.count * width**2) > _MAX_COVARIANCE_ENTRIES:
            raise InputError(
                f"bonus_kind='elliptical' stores horizon × actions × features² values, {entry_count:,} here, "
                f"and the limit is {_MAX_COVARIANCE_ENTRIES:,}. Use 'counts' or 'distillation'."
            )

    def at_step(self, state: None, oracle: Oracle, model: Model, rows: Transitions) -> Ellipses:
        features, space = _compute_unit_features(oracle, model, rows.observations), oracle.spaces.action
        by_action = (features[space.index_of(rows.actions) == action] for action in range(space.count))
        covariances = np.eye(features.shape[1]) + np.array(
            [action_features.T @ action_features for action_features in by_action]
        )
        return Ellipses(oracle, model, np.linalg.inv(covariances))


def _compute_unit_features(oracle: Oracle, model: Model, observations: ObservationDict) -> np.ndarray:
    """Return the latent oracle's memberships, or else the linear oracle's features, with unit norm."""
    space = oracle.spaces.observation
    features = flatten(space, oracle.features, observations).astype(np.float64)
    if oracle.name == "latent":
        features = oracle.predict(model | {"table": np.eye(len(model["table"]))}, features)
    elif not any(leaf.kind == "categorical" for leaf in space.leaves):
        features = np.pad(features, ((0, 0), (0, 1)), constant_values=1)
    return features / np.linalg.norm(features, axis=1, keepdims=True)
