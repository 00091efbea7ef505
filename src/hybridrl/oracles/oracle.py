"""The interface of a function class for fitted Q-iteration: weighted least squares and prediction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.settings import Count, Positive
from hybridrl.core.spaces import EnvSpaces, ObservationDict
from hybridrl.nets import features as encoding

Arrays = dict[str, np.ndarray]
Model = Any  # One member of a function class. It is `Arrays` unless the oracle overrides `export`.


@dataclass(frozen=True)
class OracleConfig:
    """The choice of regression oracle, and its hyperparameters.

    Args:
        oracle: "tabular", "linear", "latent", "mlp", "trees" or a scikit-learn regressor. None chooses by the
            observation space.
        ridge: For "linear": the L2 penalty, measured in rows of average weight.
        latent_states: For "latent": the number of latent states.
        hidden: For "mlp": the width of both hidden layers.
        gradient_steps: For "mlp": the Adam steps of each regression.
        learning_rate: For "mlp": Adam's learning rate.
    """

    oracle: Any = None
    ridge: Positive = 1e-6
    latent_states: Count = 16
    hidden: Count = 64
    gradient_steps: Count = 100
    learning_rate: Positive = 3e-3


class Regression(NamedTuple):
    """The problem of minimizing Σ weight · (f(input, action) − target)².

    Args:
        inputs: The result of `Oracle.encode` for each row.
        actions: Zero-based action indices.
        targets: In [0, 1]. Where there are no rows, a fit should tend to 0.
        weights: They sum to 1.
    """

    inputs: np.ndarray
    actions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def group_rows_by_action(self, action_count: int) -> list[np.ndarray]:
        return [np.flatnonzero(self.actions == action) for action in range(action_count)]

    def compute_target_moments(self) -> tuple[float, float]:
        """Return the weighted mean and standard deviation. The latter is positive, for use as a divisor."""
        mean = float(self.weights @ self.targets)
        return mean, max(float(np.sqrt(self.weights @ (self.targets - mean) ** 2)), 1e-4)


@dataclass(frozen=True)
class Oracle(ABC):
    """A function class with its least-squares solver. Raises `InputError` for unsupported spaces.

    Args:
        spaces: The environment's spaces.
        features: The normalization statistics of the observations.
        config: The hyperparameters.
    """

    name: ClassVar[str]
    max_width: ClassVar[int] = 32_768

    spaces: EnvSpaces
    features: encoding.Features
    config: OracleConfig

    def __post_init__(self) -> None:
        if self.width > self.max_width:
            raise InputError(
                f"The {self.name} oracle takes at most {self.max_width:,} inputs, and these observations "
                f"have {self.width:,}. Use algo='deep-hyq'."
            )

    @property
    def width(self) -> int:
        """The number of input features."""
        return sum(map(encoding.get_encoded_size, self.spaces.observation.leaves))

    def encode(self, observations: ObservationDict) -> np.ndarray:
        """Convert `observations` to the inputs of `fit` and `predict`."""
        return encoding.flatten(self.spaces.observation, self.features, observations)

    @abstractmethod
    def fit(self, regression: Regression, initial_model: Model | None, rng: np.random.Generator) -> Model:
        """Return the model that solves a regression problem.

        Args:
            regression: The inputs, actions, targets and weights.
            initial_model: The next time step's model, if any. A solver may start from a copy of it.
            rng: The source of all randomness.
        """

    @abstractmethod
    def predict(self, model: Model, inputs: np.ndarray) -> np.ndarray:
        """Return the (rows, actions) predictions of `model` for the encoded `inputs`, using NumPy."""

    def export(self, model: Model) -> Arrays:
        """Convert `model` to the named arrays of a policy file."""
        return model

    def restore(self, arrays: Arrays) -> Model:
        """Invert `export`."""
        return arrays
