"""Families of MDPs, sampled from a seed. Rewards lie in [0, 1]."""

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.theory import validation
from hybridrl.theory.classes import Linear
from hybridrl.theory.mdp import MDP
from hybridrl.theory.validation import Seed

ON_PATH, OFF_PATH = 0, 1  # The states of a lock.


def random_mdp(
    states: int,
    actions: int,
    horizon: int,
    *,
    branching: int | None = None,
    stationary: bool = False,
    seed: Seed = 0,
) -> MDP:
    """An MDP with uniformly distributed rewards and random transitions P_h(· | s, a).

    Args:
        states: The number of states S.
        actions: The number of actions A.
        horizon: The number of steps H in an episode.
        branching: The number of next states that each (h, s, a) can reach. The default is all.
        stationary: Whether the transitions and rewards are the same at every step.
        seed: An integer seed or a NumPy generator.
    """
    rng = _validate_sizes_and_create_rng(states, actions, horizon, seed, stationary)
    branching = states if branching is None else validation.validate_integer("branching", branching)
    shape = (states, actions) if stationary else (horizon, states, actions)
    reachable = rng.random((*shape, states)).argsort(-1) < branching
    weights = rng.exponential(size=reachable.shape) * reachable
    return MDP(
        weights / weights.sum(-1, keepdims=True), rng.random(shape), _sample_simplex(rng, states), horizon
    )


def linear_mdp(
    states: int, actions: int, horizon: int, dimension: int, *, seed: Seed = 0
) -> tuple[MDP, Linear]:
    """P_h(s′ | s, a) = φ(s, a)ᵀμ_h(s′) and r_h = φᵀw_h, and the class of φ (Jin et al., 2020).

    φ(s, a) is a distribution over d latent factors, each of which has its own next states and reward.

    Args:
        states: The number of states S.
        actions: The number of actions A.
        horizon: The number of steps H in an episode.
        dimension: The feature dimension d.
        seed: An integer seed or a NumPy generator.
    """
    rng = _validate_sizes_and_create_rng(states, actions, horizon, seed)
    _validate_factor_count("dimension", dimension, horizon, states, actions)
    phi, mu = (
        _sample_simplex(rng, states, actions, dimension),
        _sample_simplex(rng, horizon, dimension, states),
    )
    rewards = np.einsum("sad,hd->hsa", phi, rng.random((horizon, dimension)))
    return MDP(phi @ mu[:, None], rewards, _sample_simplex(rng, states)), Linear(phi)


def low_rank_mdp(states: int, actions: int, horizon: int, rank: int, *, seed: Seed = 0) -> MDP:
    """P_h(s′ | s, a) = φ_h(s, a)ᵀμ_h(s′) with φ unknown, and any rewards (Agarwal et al., "FLAMBE", 2020).

    Args:
        states: The number of states S.
        actions: The number of actions A.
        horizon: The number of steps H in an episode.
        rank: The dimension of φ and μ, which bounds the rank of each step's transition matrix.
        seed: An integer seed or a NumPy generator.
    """
    rng = _validate_sizes_and_create_rng(states, actions, horizon, seed)
    _validate_factor_count("rank", rank, horizon, states, actions)
    phi, mu = (
        _sample_simplex(rng, horizon, states, actions, rank),
        _sample_simplex(rng, horizon, rank, states),
    )
    return MDP(phi @ mu[:, None], rng.random((horizon, states, actions)), _sample_simplex(rng, states))


def lock_mdp(combination: object, actions: int = 2) -> MDP:
    """A combination lock with two states. A wrong action leads from state 0 to the absorbing state 1.

    Args:
        combination: The H correct actions. Taking all of them gives reward 1 at the last step.
        actions: The number of actions A.
    """
    combination, actions = (
        validation.validate_numeric("combination", combination),
        validation.validate_integer("actions", actions),
    )
    if combination.ndim != 1 or ((combination % 1 != 0) | (combination < 0) | (combination >= actions)).any():
        raise InputError(f"'combination' must be a list of actions from 0 to {actions - 1}.")
    validation.validate_size("The transitions", len(combination), 2, actions, 2)
    stays = np.zeros((len(combination), 2, actions))
    stays[np.arange(len(stays)), ON_PATH, combination.astype(int)] = 1
    rewards = np.zeros_like(stays)
    rewards[-1] = stays[-1]
    return MDP(np.stack([stays, 1 - stays], axis=-1), rewards, [1, 0])


def _validate_sizes_and_create_rng(
    states: int, actions: int, horizon: int, seed: Seed, stationary: bool = False
) -> np.random.Generator:
    for name, size in {"states": states, "actions": actions, "horizon": horizon}.items():
        validation.validate_integer(name, size)
    validation.validate_size("The transitions", 1 if stationary else horizon, states, actions, states)
    return validation.create_rng(seed)


def _validate_factor_count(name: str, count: int, *sizes: int) -> None:
    validation.validate_size("The features", validation.validate_integer(name, count), *sizes)


def _sample_simplex(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Sample distributions over the last axis. They are peaked, so that actions and states differ."""
    return rng.dirichlet(np.full(shape[-1], 0.5), shape[:-1])
