"""The registry of regression oracles."""

import math
import pkgutil

from hybridrl.core.errors import InputError, create_missing_extra_error
from hybridrl.core.spaces import EnvSpaces, Space
from hybridrl.nets.features import Features
from hybridrl.oracles.oracle import Oracle, OracleConfig
from hybridrl.oracles.tabular import count_states

# Imported on demand. A policy file names only a key of this table, never a module.
ORACLES = {
    "tabular": "hybridrl.oracles.tabular:Tabular",
    "linear": "hybridrl.oracles.linear:Linear",
    "latent": "hybridrl.oracles.latent:Latent",
    "mlp": "hybridrl.oracles.mlp:Mlp",
    "trees": "hybridrl.oracles.scikit:Scikit",
}

_MAX_TABULAR_STATES = 10_000


def build_oracle(spaces: EnvSpaces, features: Features, config: OracleConfig) -> Oracle:
    """Build the oracle that `config.oracle` selects, or the default one for the observation space.

    Args:
        spaces: The environment's spaces. The action space must be `Discrete`.
        features: The normalization statistics of the observations.
        config: The oracle's name and hyperparameters.
    """
    name = config.oracle
    if name is None:
        name = _choose_default_oracle(spaces.observation)
    elif not isinstance(name, str):
        name = "trees"  # The scikit-learn oracle, which uses `config.oracle` as its regressor.
    if name not in ORACLES:
        raise InputError(f"Unknown oracle '{name}'. Choose from: {', '.join(ORACLES)}.")
    try:
        oracle_type = pkgutil.resolve_name(ORACLES[name])
    except ModuleNotFoundError as error:
        raise create_missing_extra_error("A scikit-learn oracle", "sklearn") from error
    return oracle_type(spaces, features, config)


def _choose_default_oracle(space: Space) -> str:
    state_count = count_states(space)
    # A `Discrete` observation has no structure to generalize from, whatever its size.
    if space.is_discrete or state_count <= _MAX_TABULAR_STATES:
        return "tabular"
    return "latent" if state_count == math.inf else "mlp"  # One-hot inputs form no clusters.
