"""Policy fine-tuning: follow the offline policy for the first steps, and explore optimistically after them.

HOOVI, from Xie, Jiang, Wang, Xiong and Bai, "Policy Finetuning: Bridging Sample-Efficient Offline and Online
Reinforcement Learning", NeurIPS 2021. The offline dataset need cover an optimal policy only before a step h*.

    behavior policy:  the reference policy μ at steps h < h*, and from there greedy on an upper bound of Q*
    output policy:    greedy on a lower bound of Q*, by pessimistic value iteration

μ is the offline action frequencies. The paper's two stages run together here, without splitting the data.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hybridrl.acting.policies import RandomTies, masked_argmax
from hybridrl.algorithms import hyq
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.pevi import Pevi
from hybridrl.algorithms.wrappers import LearnerWrapper
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.settings import Count, CountOrZero, NonNegative, Positive
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.rollout import compute_next_values
from hybridrl.oracles.oracle import Regression
from hybridrl.oracles.policy import QFunction, StepwiseQPolicy
from hybridrl.oracles.tabular import count_visits


class HooviState(NamedTuple):
    lower: hyq.HyQState
    upper: StepwiseQPolicy  # From h* on.
    counts: StepwiseQPolicy  # Of the offline actions, before h*.


@dataclass(frozen=True)
class SwitchingPolicy:
    state: HooviState
    switch_step: int

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        # In a state that the offline dataset lacks, the reference policy is uniform.
        counts = self.state.counts.values(policy_input) + 1e-9
        indices = masked_argmax(np.log(counts) + rng.gumbel(size=counts.shape), policy_input.masks)
        optimistic = RandomTies(self.state.upper).choose(policy_input, rng)
        reference = self.state.counts.spaces.action.get_values_at(indices)
        return np.where(policy_input.steps < self.switch_step, reference, optimistic)


class _LowerBoundLearner(Pevi):
    name = "hoovi"


class Hoovi(LearnerWrapper):
    """Wraps the learner of the lower bound, which supplies the output policy."""

    base: _LowerBoundLearner

    @dataclass(frozen=True)
    class Config:
        oracle: Any = None  # Only "tabular".
        switch_step: CountOrZero | None = None  # h*, by default H/2. At 0 this is UCBVI.
        episodes: Count = 64  # Per iteration.
        penalty: NonNegative = Pevi.Config.penalty  # β, in both bounds.
        max_reward: Positive = 1  # The assumed reward of an untried action, unless a larger one occurs.

    def __init__(self, problem: TaskSpec, config: Config):
        pevi_config = Pevi.Config(config.oracle, episodes=config.episodes, penalty=config.penalty)
        super().__init__(_LowerBoundLearner(problem, pevi_config), config)
        self.horizon = self.base.horizon
        self.switch_step = self.horizon // 2 if config.switch_step is None else config.switch_step
        if self.switch_step > self.horizon:
            raise InputError(f"switch_step={self.switch_step} is past the horizon, {self.horizon}.")

    def get_base_state(self, state: HooviState) -> hyq.HyQState:
        return state.lower

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> HooviState:
        lower = self.base.init(sources, rng)
        unfitted, counts = lower.policy, list(lower.policy.functions)
        for step in range(self.switch_step):
            for _, rows, _ in sources.at_step(step):  # The replay buffer is still empty.
                inputs, space = unfitted.oracle.encode(rows.observations), unfitted.spaces.action
                model = count_visits(inputs, space.index_of(rows.actions), space.count)
                counts[step] = QFunction(model, 0.0, 1.0)
        return HooviState(lower, unfitted, replace(unfitted, functions=tuple(counts)))

    def update(self, state: HooviState, sources: MixedBuffer, rng: np.random.Generator) -> HooviState:
        lower = self.base.update(state.lower, sources, rng)
        return state._replace(lower=lower, upper=self._compute_upper_bounds(state.upper, sources, rng))

    def behaviour(self, state: HooviState) -> Policy:
        return SwitchingPolicy(state, self.switch_step)

    def _compute_upper_bounds(
        self, upper: StepwiseQPolicy, sources: MixedBuffer, rng: np.random.Generator
    ) -> StepwiseQPolicy:
        """An upper bound is the maximum remaining return minus a lower bound on the shortfall from it."""
        oracle, functions = upper.oracle, list(upper.functions)
        rewards = np.concatenate(
            [source.table.rewards[source.rows()] for source in sources.get_active_buffers()] or [[0]]
        )
        max_reward = max(float(np.abs(rewards).max()), self.config.max_reward)
        empty_table = {"states": np.zeros(1, np.int64), "table": np.zeros((1, upper.spaces.action.count))}
        for step in reversed(range(self.switch_step, self.horizon)):
            max_return = max_reward * (self.horizon - step)
            functions[step] = QFunction(empty_table, max_return, max_return)
            if batches := sources.at_step(step):
                rows = Transitions.concatenate([batch.transitions for batch in batches])
                next_policy = replace(upper, functions=(*functions, None))
                shortfalls = (
                    max_return
                    - rows.rewards.astype(np.float64)
                    - compute_next_values(rows, next_policy.compute_best_values)
                )
                max_shortfall = max(float(shortfalls.max()), max_reward)
                inputs, actions = oracle.encode(rows.observations), upper.spaces.action.index_of(rows.actions)
                # Both buffers sample the same true value, so all rows have equal weight.
                regression = Regression(
                    inputs, actions, shortfalls / max_shortfall, np.full(len(rows), 1 / len(rows))
                )
                functions[step] = QFunction(
                    oracle.fit(regression, None, rng), max_return, max_return - max_shortfall
                )
        return replace(upper, functions=tuple(functions))
