"""The explorer of `hyq`: the same backward pass, with novel values raised toward an upper bound.

    Q_h = (1 − u_h) f_h + u_h c_h,    f_h fitted to r + max_a′ Q_h+1(s′, a′)

The novelty u is 1 for an untried action. The bound c exceeds every value of the base learner, so such an
action is optimal at its step, and so is every zero-cost path to it.
"""

import pkgutil
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hybridrl.acting.policies import GreedyPolicy
from hybridrl.acting.stepwise import apply_by_step
from hybridrl.algorithms.exploration.bonus import BonusConfig, Explorer
from hybridrl.algorithms.hyq import HyQ, HyQState, fit_targets
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.spaces import EnvSpaces, ObservationDict
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.oracles.novelty import Novelty, NoveltyEstimator, get_default_bonus_kind
from hybridrl.oracles.oracle import Oracle
from hybridrl.oracles.policy import QFunction

_MEASURES = {
    "counts": "hybridrl.oracles.novelty:CountEstimator",
    "elliptical": "hybridrl.oracles.novelty:EllipticalEstimator",
    "distillation": "hybridrl.oracles.distilled:DistillationEstimator",  # Imports JAX.
}


class Optimistic(NamedTuple):
    """The optimistic Q-function of one step. Without data at that step, it is the upper bound."""

    upper_bound: float
    function: QFunction | None = None
    novelty: Novelty | None = None

    def values(self, oracle: Oracle, observations: ObservationDict) -> np.ndarray:
        inputs = oracle.encode(observations)
        if self.function is None or self.novelty is None:
            return np.full((len(inputs), oracle.spaces.action.count), self.upper_bound)
        fitted = self.function.values(oracle, inputs).clip(self.function.low, self.function.high)
        return self.upper_bound - (1 - self.novelty.compute_novelty(observations)) * (
            self.upper_bound - fitted
        )


@dataclass(frozen=True)
class OptimisticPolicy(GreedyPolicy):
    spaces: EnvSpaces
    oracle: Oracle
    functions: tuple[Optimistic, ...]

    def values(self, policy_input: PolicyInput) -> np.ndarray:
        def compute_step_values(step: int, rows: PolicyInput) -> np.ndarray:
            return self.functions[step].values(self.oracle, rows.observations)

        return apply_by_step(policy_input, len(self.functions) - 1, compute_step_values)

    def compute_targets(self, rows: Transitions) -> np.ndarray:
        """Return the regression targets of transitions that lead to this policy's first step."""
        next_input = PolicyInput(rows.next_observations, np.zeros(len(rows), int), rows.next_action_masks)
        return rows.rewards + np.where(
            rows.terminations, 0, self.compute_best_values(next_input) if self.functions else 0.0
        )


class FiniteHorizonExplorerState(NamedTuple):
    policy: OptimisticPolicy
    memory: Any  # The state of the novelty measure.


def compute_upper_bound(functions: tuple[QFunction | None, ...], weight: float) -> float:
    """Return the highest fitted value plus `weight` times the range of all values."""
    high = max((function.high for function in functions if function), default=0.0)
    low = min((function.low for function in functions if function), default=0.0)
    return high + weight * (high - low or 1)


class FiniteHorizonExplorer(Explorer):
    def __init__(self, learner: HyQ, config: BonusConfig):
        self.learner, self.weight = learner, config.bonus
        kind = config.bonus_kind or get_default_bonus_kind(learner.oracle)
        self.measure: NoveltyEstimator = pkgutil.resolve_name(_MEASURES[kind])(
            learner.oracle, learner.horizon
        )

    def update(
        self,
        state: FiniteHorizonExplorerState | None,
        base_state: HyQState,
        sources: MixedBuffer,
        rng: np.random.Generator,
    ) -> FiniteHorizonExplorerState:
        oracle, upper_bound = (
            base_state.policy.oracle,
            compute_upper_bound(base_state.policy.functions, self.weight),
        )
        memory = self.measure.update_state(state and state.memory, sources, rng)
        next_policy, initial_model = OptimisticPolicy(oracle.spaces, oracle, ()), None
        for step in reversed(range(self.learner.horizon)):
            q_function = Optimistic(upper_bound)
            if weighted := sources.at_step(step):
                batches = [group.transitions for group in weighted]
                targets = np.concatenate([next_policy.compute_targets(rows) for rows in batches])
                function, _ = fit_targets(oracle, weighted, targets, initial_model, rng)
                initial_model = function.model
                novelty = self.measure.at_step(
                    memory, oracle, initial_model, Transitions.concatenate(batches)
                )
                q_function = Optimistic(max(upper_bound, function.high), function, novelty)
            next_policy = replace(next_policy, functions=(q_function, *next_policy.functions))
        return FiniteHorizonExplorerState(next_policy, memory)

    def behaviour(self, state: FiniteHorizonExplorerState) -> Policy:
        return self.learner.create_behavior_policy(state.policy)
