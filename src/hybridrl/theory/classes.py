"""Function classes ℱ. Each step has its own member f_h, and f_H = 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.theory import validation
from hybridrl.theory.mdp import MDP
from hybridrl.theory.validation import TOLERANCE, Seed


@dataclass(frozen=True)
class Tabular:
    """The class of all functions of (s, a)."""


class Linear:
    """f_h(s, a) = φ(s, a)ᵀθ_h for any θ_h, where φ(s, a) = `features[s, a]`.

    Args:
        features: The feature map φ, of shape (S, A, d).
    """

    def __init__(self, features: Any):
        self.features = validation.validate_shape("features", features, ("S", "A", "d"))
        self.dimension = self.features.shape[-1]
        validation.validate_size("The features' covariance", self.dimension, self.dimension)
        flat = self.features.reshape(-1, self.dimension)
        lengths = np.linalg.norm(flat, axis=0)
        if not lengths.any():
            raise InputError("'features' are all zero.")
        # Whatever depends only on the span is computed in this orthonormal basis, so units do not matter.
        self.basis = compute_row_space((flat[:, lengths > 0] / lengths[lengths > 0]).T)  # (S · A, rank)

    def sample(self, count: int, horizon: int, seed: Seed = 0) -> Finite:
        """Sample a finite subclass, with θ_h ~ N(0, I).

        Args:
            count: The number of members.
            horizon: The number of steps H in an episode.
            seed: An integer seed or a NumPy generator.
        """
        count, horizon = (
            validation.validate_integer("count", count),
            validation.validate_integer("horizon", horizon),
        )
        validation.validate_size("The class", count, horizon, max(len(self.basis), self.dimension))
        theta = validation.create_rng(seed).standard_normal((count, horizon, self.dimension))
        return Finite(np.tensordot(theta, self.features, (-1, -1)))

    def spans(self, tables: np.ndarray) -> bool:
        """Return whether every table lies in the span of the features.

        Args:
            tables: Functions of (s, a), of shape (…, S, A).
        """
        flat = tables.reshape(-1, len(self.basis))
        return np.abs(flat - flat @ self.basis @ self.basis.T).max() <= TOLERANCE * np.abs(flat).max()


class Finite:
    """The N functions `members[i]`. ℱ_h is the set of their tables at step h.

    Args:
        members: The functions, of shape (N, H, S, A).
    """

    def __init__(self, members: Any):
        self.members = validation.validate_shape("members", members, ("N", "H", "S", "A"))

    @classmethod
    def product(cls, tables: Any, horizon: int) -> Finite:
        """ℱ_0 × … × ℱ_H−1, where every ℱ_h is the same set of K tables. It has K^H members.

        Args:
            tables: The tables, of shape (K, S, A).
            horizon: The number of steps H, at most 32.
        """
        tables, horizon = (
            validation.validate_shape("tables", tables, ("K", "S", "A")),
            validation.validate_integer("horizon", horizon),
        )
        if horizon > 32:
            raise InputError(f"'horizon' of a product class must be at most 32, not {horizon:,}.")
        validation.validate_size("The class", len(tables) ** horizon, horizon, tables[0].size)
        return cls(tables[np.indices((len(tables),) * horizon).reshape(horizon, -1).T])

    def __len__(self) -> int:
        return len(self.members)

    def at_step(self, h: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct tables of ℱ_h, and the index among them of each member's table.

        Args:
            h: The step, from 0 to H − 1.
        """
        return np.unique(self.members[:, h], axis=0, return_inverse=True)


FunctionClass = Tabular | Linear | Finite
TABULAR = Tabular()


def validate_function_class(mdp: MDP, function_class: Any, *kinds: type) -> Any:
    """Return `function_class`, which must be an instance of one of `kinds` with the sizes of `mdp`."""
    if not isinstance(function_class, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise InputError(f"'function_class' must be {names}, not {type(function_class).__name__}.")
    if isinstance(function_class, Linear) and (sizes := function_class.features.shape[:2]) != mdp.shape[1:]:
        raise InputError(f"The features are for (S, A) = {sizes}, and the MDP has {mdp.shape[1:]}.")
    if isinstance(function_class, Finite) and (sizes := function_class.members.shape[1:]) != mdp.shape:
        raise InputError(f"The class is for (H, S, A) = {sizes}, and the MDP has {mdp.shape}.")
    return function_class


def compute_row_space(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis, as columns, of the row space. Each row's norm must be at most 1."""
    _, singular_values, directions = np.linalg.svd(matrix, full_matrices=False)
    return directions[singular_values > TOLERANCE].T
