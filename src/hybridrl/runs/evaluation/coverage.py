"""An estimate of how well the offline dataset covers a policy, from the policy's own features.

With φ(s, a) those features and Σ = E[φφᵀ], a row's leverage under the dataset D is φᵀ Σ_D⁻¹ φ. Its mean over
the policy's rows, tr(Σ_D⁻¹ Σ_π), bounds the transfer coefficient of the functions that are linear in φ.
"""

from typing import Any

import numpy as np

from hybridrl.core.protocols import StorablePolicy
from hybridrl.core.transitions import Transitions
from hybridrl.nets.features import Features, flatten, get_encoded_size
from hybridrl.nets.network import NetworkPolicy

SAMPLE_ROWS = 1024
_MIN_ROWS = 100
_MAX_FEATURES = 64
_RIDGE = 1e-3  # Of the features' mean square. It keeps the ratio finite, at about 1000 at most.
_COVERED_QUANTILE = 0.99  # The quantile of the dataset's own leverages up to which a row counts as covered.


def estimate_coverage(
    policy: StorablePolicy, rollout: Transitions, offline: Transitions, held_out: Transitions
) -> dict[str, float] | None:
    """Return the leverage ratio and the covered fraction, or None for too few or too large observations.

    Args:
        policy: The policy whose features are used.
        rollout: Transitions of that policy.
        offline: A sample of the offline dataset.
        held_out: A second, independent sample of it.
    """
    if len(rollout) < _MIN_ROWS or sum(map(get_encoded_size, policy.spaces.observation.leaves)) > 2**20:
        return None
    policy_features, offline_features, held_out_features = _compute_features(
        policy, [rollout, offline, held_out]
    )
    offline_leverages = compute_leverages(*policy_features, *offline_features)
    return {
        "ratio": float(
            offline_leverages.mean() / compute_leverages(*policy_features, *policy_features).mean()
        ),
        "covered_share": float(
            (
                offline_leverages
                <= 1.001
                * np.quantile(compute_leverages(*held_out_features, *offline_features), _COVERED_QUANTILE)
            ).mean()
        ),
    }


def compute_leverages(
    features: np.ndarray, groups: np.ndarray, basis: np.ndarray, basis_groups: np.ndarray
) -> Any:
    """Return the leverage of each row of `features` under `basis`. Groups (actions) share no features."""
    ridge, result = _RIDGE * (basis**2).mean() * np.eye(basis.shape[1]), np.zeros(len(features))
    for group in np.unique(groups):
        group_basis, rows = basis[basis_groups == group], features[groups == group]
        result[groups == group] = (
            rows @ np.linalg.inv(group_basis.T @ group_basis / len(basis) + ridge) * rows
        ).sum(1)
    return result


def _compute_features(policy: Any, samples: list[Transitions]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the last hidden layer, or the standardized inputs for a policy that is not one network."""
    space, actions = policy.spaces.observation, policy.spaces.action
    rows = Transitions.concatenate(samples)
    if isinstance(policy, NetworkPolicy):
        features = policy.compute_hidden_features(rows.observations)
    else:
        features = flatten(space, Features.fit(space, rows.observations), rows.observations)
    if (count := features.shape[1]) > _MAX_FEATURES:  # More would need a larger sample.
        features = features @ np.random.default_rng(0).normal(0, count**-0.5, (count, _MAX_FEATURES))
    columns, groups = [features, np.ones((len(rows), 1))], np.zeros(len(rows), int)
    if actions.is_discrete:
        groups = rows.actions
    else:
        flat = rows.actions.reshape(len(rows), -1).astype(float)
        columns.append((flat - flat.mean(0)) / (flat.std(0) + 1e-9))
    ends = np.cumsum(list(map(len, samples)))[:-1]
    return list(zip(np.split(np.hstack(columns), ends), np.split(groups, ends), strict=True))
