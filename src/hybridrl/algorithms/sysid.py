"""Agnostic system identification: fit a model to offline and on-policy data, and plan in it.

Ross and Bagnell, "Agnostic System Identification for Model-Based Reinforcement Learning", ICML 2012. With
β the offline ratio, each iteration computes

    P̂ = argmax_P  β · E_offline[log P(s′ | s, a)] + (1 − β) · E_online[log P(s′ | s, a)]
    π = argmax_π V_P̂^π

The model is one table for all time steps, so they share their data and the dataset needs no step numbers.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hybridrl.acting.policies import masked_argmax
from hybridrl.algorithms.hyq import HyQ, HyQState
from hybridrl.algorithms.tabular import TabularLearner
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, WeightedRows
from hybridrl.data.buffers.rollout import compute_next_values
from hybridrl.data.buffers.transition_buffers import Buffer
from hybridrl.oracles.oracle import Oracle
from hybridrl.oracles.policy import QFunction, StepwiseQPolicy
from hybridrl.oracles.tabular import find_unique

_ERROR_SAMPLE_SIZE = 1000


class TabularModel(NamedTuple):
    """The maximum-likelihood model, which is the weighted frequencies. P̂ is stored as a sparse matrix."""

    states: np.ndarray  # Those in the data, sorted. The fields below use indices into this array.
    is_tried: np.ndarray  # (states, actions)
    allowed: np.ndarray  # (states, actions): the actions that no mask has excluded.
    rewards: np.ndarray  # (states, actions)
    cells: np.ndarray  # For each nonzero entry of P̂: state · actions + action.
    next_states: np.ndarray  # For each entry.
    probabilities: np.ndarray  # For each entry. A cell's remaining probability is that of termination.

    @classmethod
    def fit(cls, oracle: Oracle, batches: list[WeightedRows]) -> Self:
        rows = Transitions.concatenate([batch.transitions for batch in batches])
        encoded = np.concatenate([oracle.encode(rows.observations), oracle.encode(rows.next_observations)])
        states, indices = find_unique(encoded)
        shape, (state_indices, next_indices) = (len(states), oracle.spaces.action.count), np.split(indices, 2)
        cells = np.ravel_multi_index((state_indices, rows.actions - oracle.spaces.action.start), shape)
        weights = np.concatenate([np.full(len(batch.transitions), batch.weight) for batch in batches])
        weight_sums = np.bincount(cells, weights, np.prod(shape))
        weights /= weight_sums[cells]
        rewards = np.bincount(cells, weights * rows.rewards, weight_sums.size).reshape(shape)

        continues = ~rows.terminations
        entries, entry_indices = find_unique((cells * len(states) + next_indices)[continues])
        allowed = np.ones(shape, bool)
        for _, transitions, _ in batches:
            if transitions.next_action_masks is not None:
                reached_indices = np.searchsorted(states, oracle.encode(transitions.next_observations))
                next_masks = transitions.next_action_masks | transitions.terminations[:, None]
                np.logical_and.at(allowed, reached_indices, next_masks)
        probabilities = np.bincount(entry_indices, weights[continues])
        entry_cells, entry_next_states = np.divmod(entries, len(states))
        return cls(
            states,
            weight_sums.reshape(shape) > 0,
            allowed,
            rewards,
            entry_cells,
            entry_next_states,
            probabilities,
        )

    def apply_backup(self, oracle: Oracle, next_function: QFunction | None) -> QFunction:
        """Return r̂ + P̂ max_a′ f_h+1. An untried action gets the lowest value that the rewards allow."""
        values, low = self.rewards, min(self.rewards.min(), 0)
        if next_function is not None:
            next_values = next_function.values(oracle, self.states)
            max_values = next_values[np.arange(len(next_values)), masked_argmax(next_values, self.allowed)]
            expected_next_values = np.bincount(
                self.cells, self.probabilities * max_values[self.next_states], values.size
            )
            values, low = values + expected_next_values.reshape(values.shape), low + next_function.low
        high = float(values.max())
        table = np.where(self.is_tried, values - low, 0) / (high - low or 1)
        return QFunction({"states": self.states, "table": table}, float(low), high)


class SysId(TabularLearner):
    name = "sysid"

    @dataclass(frozen=True)
    class Config(HyQ.Config):
        stationary: bool = True  # False fits one model for each time step.

    config: Config

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> HyQState:
        if not self.config.stationary:
            sources.require_steps("the setting stationary=true")
        return HyQState(StepwiseQPolicy(self.spaces, self.oracle, (None,) * self.horizon), 0, {})

    def update(self, state: HyQState, sources: MixedBuffer, rng: np.random.Generator) -> HyQState:
        model, next_function, functions, fit_count = None, None, list(state.policy.functions), state.fit_count
        for step in reversed(range(self.horizon)):
            if self.config.stationary:
                batches = sources.at_step(None) if model is None else []
            else:
                batches = sources.at_step(step)
            if batches:  # Otherwise the next time step's model is reused.
                model, fit_count = TabularModel.fit(self.oracle, batches), fit_count + 1
            functions[step] = next_function = (
                None if model is None else model.apply_backup(self.oracle, next_function)
            )
        policy = replace(state.policy, functions=tuple(functions))
        errors = {
            origin: _compute_bellman_error(policy, sources.sources[origin], rng)
            for origin in sources.get_ratios()
        }
        return HyQState(policy, fit_count, errors)


def _compute_bellman_error(policy: StepwiseQPolicy, buffer: Buffer, rng: np.random.Generator) -> float:
    """Return the mean δ² of a sample. A row uses its time step clipped to the horizon, or 0 if unknown."""
    rows, last_step = (
        buffer.table.take(buffer.sample_indices(_ERROR_SAMPLE_SIZE, rng)),
        len(policy.functions) - 1,
    )
    steps = np.zeros(len(rows), int) if rows.steps is None else rows.steps.clip(max=last_step)
    expected_next_values = compute_next_values(replace(rows, steps=steps), policy.compute_best_values) * (
        steps < last_step
    )
    values = policy.values(PolicyInput(rows.observations, steps, None))
    action_values = values[np.arange(len(rows)), policy.spaces.action.index_of(rows.actions)]
    return float(np.mean((action_values - rows.rewards - expected_next_values) ** 2))
