"""Reward-agnostic fine-tuning: tabular exploration and imitation that read no reward, then pessimism."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hybridrl.algorithms.pevi import Pevi
from hybridrl.core.transitions import Transitions
from hybridrl.data.dataset import Dataset
from hybridrl.theory import datasets, validation
from hybridrl.theory.driver import Trace
from hybridrl.theory.mdp import MDP
from hybridrl.theory.methods.pevi import pevi
from hybridrl.theory.mixtures import Mixture, OccupancyLoss, design_mixture, roll_out_mixture
from hybridrl.theory.validation import Seed

_NORM_ORDER = 16  # This norm is a smooth maximum over the actions, within a factor of A^(1/16).


def reward_agnostic_finetuning(
    mdp: MDP,
    log: Dataset | None,
    episodes: int,
    *,
    min_visits: int = 1,
    smoothing: float = 1,
    iterations: int = 100,
    tolerance: float = 0.2,
    penalty: float = Pevi.Config.penalty,
    seed: Seed = 0,
) -> Trace:
    """After Li, Zhan, Lee, Chi and Chen, "Reward-agnostic Fine-tuning" (2023).

    With c = `smoothing` / (KH), and d the occupancy of a mixture of policies in the estimated transitions,
    a third of the K episodes goes to each of

        estimation    the transitions of each step in turn, by exploring that step
        exploration   the mixture that maximizes Σ_h,s,a log(c + d)
        imitation     the mixture that minimizes Σ_h,s max_a ν̂ / (c + d)

    ν̂ comes from a random half of the dataset. Only then are rewards read: `pevi` plans on the other half and
    the last two thirds of the episodes. The trace holds the uniform policy and the result.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition. With None, exploration also gets the
            episodes of imitation.
        episodes: The number of online episodes K, at least 3H.
        min_visits: An (h, s, a) with fewer visits leads to a sink in the estimate, and has ν̂ = 0.
        smoothing: c, in units of 1 / (KH).
        iterations: The maximum number of Frank-Wolfe iterations for each mixture.
        tolerance: The relative duality gap at which Frank-Wolfe stops.
        penalty: The multiplier of the Bernstein penalty, as in `pevi`.
        seed: An integer seed or a NumPy generator.
    """
    episodes = validation.validate_integer("episodes", episodes, 3 * mdp.horizon)
    min_visits = validation.validate_integer("min_visits", min_visits)
    offset = validation.validate_number("smoothing", smoothing, 1e-6, 1e6) / (episodes * mdp.horizon)
    design = functools.partial(
        design_mixture,
        iterations=validation.validate_integer("iterations", iterations),
        tolerance=validation.validate_number("tolerance", tolerance),
    )
    validation.validate_number("penalty", penalty, 0, 1e9)
    validation.validate_size(
        "The estimated transitions", mdp.horizon, mdp.states + 1, mdp.actions, mdp.states + 1
    )
    validation.validate_size("The mixture's policies", iterations + 1, *mdp.shape)
    datasets.validate_transition_count(episodes * mdp.horizon)
    rng, offline_halves = validation.create_rng(seed), []
    if log is not None:
        datasets.validate_has_rewards(log)
        rows = datasets.get_transitions(mdp, log)
        is_first_half = rng.random(len(rows)) < 0.5
        offline_halves = [rows.take(np.flatnonzero(mask)) for mask in (is_first_half, ~is_first_half)]

    def roll_out(mixture: Mixture, count: int) -> Transitions:
        return roll_out_mixture(mdp, mixture._replace(policies=mixture.policies[:, :, :-1]), count, rng)

    step_episodes = episodes // (3 * mdp.horizon)
    model = _estimate_model(
        mdp.shape, lambda model, loss: roll_out(design(model, loss), step_episodes), offset, min_visits
    )
    losses = [create_exploration_loss(offset, np.ones(mdp.horizon))]
    if offline_halves:
        counts = datasets.count_transitions(model.shape, offline_halves[0])
        nu = counts * (counts >= min_visits) / np.maximum(counts.sum((1, 2), keepdims=True), 1)
        losses.append(create_imitation_loss(offset, nu))
    remaining_count = episodes - step_episodes * mdp.horizon
    online = [
        roll_out(design(model, loss), (remaining_count + index) // len(losses))
        for index, loss in enumerate(losses)
    ]

    rows = replace(Transitions.concatenate(online + offline_halves[1:]), episode_ids=None)
    # The penalty scales with a range that includes 0, so a constant added to the rewards would inflate it.
    reward_offsets = _compute_reward_offsets(rows, mdp.horizon)
    rows = datasets.subtract_reward_offsets(rows, reward_offsets)
    planned = pevi(mdp, Dataset.from_transitions(rows, mdp.spaces), penalty=penalty)
    assert planned.functions is not None
    action_values = planned.functions[-1] + reward_offsets[::-1].cumsum()[::-1, None, None]
    return Trace(
        np.array([mdp.uniform_policy(), planned.policy]),
        np.array([np.zeros(mdp.shape), action_values]),
        np.array([0, episodes * mdp.horizon]),
        planned.calls,
    )


def create_exploration_loss(offset: float, step_weights: np.ndarray) -> OccupancyLoss:
    """−Σ log(c + d) over the steps with weight 1, and all states but the last, which is the sink."""

    def compute_loss(occupancy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state_count = occupancy.shape[-2]
        weights = np.outer(step_weights, np.arange(state_count) < state_count - 1)[..., None]
        return -(weights * np.log(offset + occupancy)).sum((-3, -2, -1)), -weights / (offset + occupancy)

    return compute_loss


def create_imitation_loss(offset: float, nu: np.ndarray) -> OccupancyLoss:
    """Σ_h,s max_a ν / (c + d), with a smooth maximum."""

    def compute_loss(occupancy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ratios = nu / (offset + occupancy)
        norms = np.linalg.norm(ratios, _NORM_ORDER, axis=-1, keepdims=True)
        action_weights = (ratios / np.where(norms > 0, norms, 1)) ** _NORM_ORDER
        return norms.sum((-3, -2, -1)), -action_weights * norms / (offset + occupancy)

    return compute_loss


def _compute_reward_offsets(rows: Transitions, horizon: int) -> np.ndarray:
    """Return the point nearest to 0 in the range of each step's rewards."""
    assert rows.steps is not None
    minima, maxima = np.full(horizon, np.inf), np.full(horizon, -np.inf)
    np.minimum.at(minima, rows.steps, rows.rewards)
    np.maximum.at(maxima, rows.steps, rows.rewards)
    return np.clip(0, minima, maxima)


def _estimate_model(
    shape: tuple[int, int, int],
    explore: Callable[[MDP, OccupancyLoss], Transitions],
    offset: float,
    min_visits: int,
) -> MDP:
    """Return the estimated MDP, which has no rewards and a sink as its last state.

    `explore` is called H times: for the start distribution, and then for each step but the last.
    """
    horizon, sink, actions = shape
    shape = (horizon, sink + 1, actions)
    transitions, rewards = np.zeros((*shape, sink + 1)), np.zeros(shape)
    transitions[..., sink] = 1
    # With the start unknown, everything is in the sink, and the design is the uniform policy.
    model = MDP(transitions, rewards, transitions[0, 0, 0])
    start_counts = datasets.count_transitions(
        shape[:2], explore(model, create_exploration_loss(offset, np.zeros(horizon)))
    )[0]
    start = start_counts / start_counts.sum()
    for step in range(horizon - 1):
        rows = explore(
            MDP(transitions, rewards, start), create_exploration_loss(offset, np.eye(horizon)[step])
        )
        counts = datasets.count_transitions(transitions.shape, rows)[step]
        is_known = counts.sum(-1) >= min_visits
        transitions[step, is_known] = counts[is_known] / counts[is_known].sum(-1, keepdims=True)
    return MDP(transitions, rewards, start)
