"""DAgger: clone an expert's actions in the states that the learner's own policy visits.

Ross, Gordon and Bagnell, "A Reduction of Imitation Learning and Structured Prediction to No-Regret Online
Learning", AISTATS 2011. Each iteration rolls out β π* + (1 − β) π, queries the expert π* in every state, and
minimizes the cloning loss of `bc.py` over all labels so far:

    D ← D ∪ {(s, π*(s))},    π ← argmin Σ_D loss(π(s), π*(s))

The replay buffer is D: it stores the expert's labels in place of the actions that were taken.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from hybridrl.acting.collectors import StepCollector
from hybridrl.algorithms.bc import BcConfig, BehaviorCloningLearner
from hybridrl.algorithms.learner import Metrics
from hybridrl.algorithms.minibatch import OffPolicyState
from hybridrl.core.protocols import (
    EnvRunner,
    Policy,
    PolicyInput,
    PolicyState,
    create_policy_state,
    select_actions,
)
from hybridrl.core.settings import Count, Positive, Share
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer


@dataclass(frozen=True)
class DaggerConfig(BcConfig):
    environments: Annotated[int, Interval(ge=1, le=256)] = 2  # Few, so that few labels span whole episodes.
    updates_per_step: Positive = 1.0
    expert_share: Share = 0.0  # The initial β. The expert also acts until the first update.
    expert_half_life: Count = 500  # Of β, in steps.


@dataclass
class _LabelingPolicy:
    """Queries `expert` once for each row, and takes its action with `expert_probability`. Has its state."""

    policy: Policy
    expert: Policy
    expert_probability: float
    labels: np.ndarray | None = None  # Of the latest step.

    def create_state(self, row_count: int) -> PolicyState:
        return create_policy_state(self.expert, row_count)

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        self.labels, state = select_actions(self.expert, policy_input, state, rng)
        if self.policy is self.expert:
            return self.labels, state
        actions = self.policy.choose(policy_input, rng)
        is_expert = rng.random(len(actions)) < self.expert_probability
        actions[is_expert] = self.labels[is_expert]
        return actions, state


@dataclass(frozen=True)
class LabelingCollector(StepCollector):
    expert: Policy
    config: DaggerConfig

    def collect(
        self, runner: EnvRunner, policy: Policy, rng: np.random.Generator, budget: int
    ) -> Iterator[Transitions]:
        beta = self.config.expert_share * 0.5 ** (runner.steps_taken / self.config.expert_half_life)
        labeling_policy: Any = _LabelingPolicy(policy, self.expert, beta)
        for transitions in super().collect(runner, labeling_policy, rng, budget):
            yield replace(transitions, actions=labeling_policy.labels)


class Dagger(BehaviorCloningLearner):
    Config = DaggerConfig
    default_steps = 20_000
    needs_expert = True
    relabels = True

    @property
    def expert(self) -> Policy:
        assert self.problem.expert is not None
        return self.problem.expert

    @property
    def collector(self) -> LabelingCollector:
        steps = round(self.updates_per_call / self.config.updates_per_step)
        return LabelingCollector(self.config.environments, steps, self.expert, self.config)

    def _schedule_updates(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> tuple[OffPolicyState, float]:
        state, due_count = super()._schedule_updates(state, sources, rng)
        return state, due_count + (sources.replay.insert_count - state.steps) * self.config.updates_per_step

    def behaviour(self, state: OffPolicyState) -> Policy:
        return self.policy(state) if state.updates else self.expert

    def metrics(self, state: OffPolicyState) -> Metrics:
        return super().metrics(state) | {"expert_queries": state.steps}
