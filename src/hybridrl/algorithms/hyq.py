"""Hy-Q: fitted Q-iteration on a fixed mixture of offline and online data, with a Q-function for each step.

Song, Zhou, Sekhari, Bagnell, Krishnamurthy and Sun, "Hybrid RL: Using Both Offline and Online Data Can Make
RL Efficient", ICLR 2023. Each iteration collects with the greedy policy.
Then, from f_H = 0 and for h = H−1 … 0:

    f_h = argmin_f  β · E_offline,h[δ²] + (1 − β) · E_online,h[δ²],    δ = f(s, a) − r − max_a′ f_h+1(s′, a′)

An offline ratio β of 1 is offline FQI, and 0 is online FQI.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from hybridrl.acting.collectors import EpisodeCollector, RollInCollector
from hybridrl.acting.policies import EpsilonGreedy, GreedyPolicy, RandomTies, masked_argmax
from hybridrl.algorithms.learner import Learner, Metrics, TaskSpec, average_bellman_errors, build_fit_metrics
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Collector, Policy, PolicyInput
from hybridrl.core.settings import Count, Share
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, WeightedRows
from hybridrl.nets.features import Features
from hybridrl.oracles.catalogue import build_oracle
from hybridrl.oracles.oracle import Model, Oracle, OracleConfig, Regression
from hybridrl.oracles.policy import QFunction, StepwiseQPolicy

_FEATURE_SAMPLE_SIZE = 10_000


def fit_oracle_features(oracle: Oracle, sources: MixedBuffer, rng: np.random.Generator) -> Oracle:
    """Return `oracle` with normalization statistics from a sample of `sources`, if it has any rows."""
    if not sources.get_ratios():
        return oracle
    sample = sources.sample(_FEATURE_SAMPLE_SIZE, rng).observations
    return replace(oracle, features=Features.fit(oracle.spaces.observation, sample))


def compute_bellman_targets(oracle: Oracle, next_function: QFunction | None, rows: Transitions) -> np.ndarray:
    """Return r + max f_h+1(s′, ·) over the allowed actions. A truncation bootstraps, a termination not."""
    if next_function is None:
        return rows.rewards.astype(np.float64)
    values = next_function.values(oracle, oracle.encode(rows.next_observations))
    max_values = values[np.arange(len(rows)), masked_argmax(values, rows.next_action_masks)]
    # Without clipping, extrapolation errors compound from one time step to the next.
    return rows.rewards + np.where(
        rows.terminations, 0, np.clip(max_values, next_function.low, next_function.high)
    )


def fit_step(
    oracle: Oracle, batches: list[WeightedRows], next_function: QFunction | None, rng: np.random.Generator
) -> tuple[QFunction, dict[str, float]]:
    """Return f_h, and its mean squared Bellman error on each buffer.

    Args:
        oracle: The function class.
        batches: The transitions of time step h from each buffer, with their weights.
        next_function: f_h+1, or None for 0.
        rng: The source of the oracle's randomness.
    """
    targets = np.concatenate([compute_bellman_targets(oracle, next_function, rows) for _, rows, _ in batches])
    return fit_targets(oracle, batches, targets, next_function and next_function.model, rng)


def fit_targets(
    oracle: Oracle,
    batches: list[WeightedRows],
    targets: np.ndarray,
    initial_model: Model,
    rng: np.random.Generator,
) -> tuple[QFunction, dict[str, float]]:
    """Return the Q-function fitted to given targets, and its mean squared error on each buffer.

    Args:
        oracle: The function class.
        batches: The transitions from each buffer, with their weights.
        targets: One for each row of `batches`, in order and in the environment's reward units.
        initial_model: A model for an iterative solver to start from, or None.
        rng: The source of the oracle's randomness.
    """
    inputs = np.concatenate([oracle.encode(rows.observations) for _, rows, _ in batches])
    actions = np.concatenate([rows.actions for _, rows, _ in batches]) - oracle.spaces.action.start
    sizes = [len(rows) for _, rows, _ in batches]
    weights = np.repeat([weight for _, _, weight in batches], sizes)

    # An untried action gets the value `low`, which must not exceed the value of any action in the data.
    max_abs_reward = max(float(np.abs(rows.rewards).max()) for _, rows, _ in batches)
    low, high = (0.0 if targets.min() >= 0 else float(targets.min()) - max_abs_reward), float(targets.max())
    regression = Regression(inputs, actions, (targets - low) / (high - low or 1), weights)
    function = QFunction(oracle.fit(regression, initial_model, rng), low, high)

    errors = (function.values(oracle, inputs)[np.arange(len(actions)), actions] - targets) ** 2
    errors_by_batch = zip(batches, np.split(errors, np.cumsum(sizes)[:-1]), strict=True)
    return function, {batch.origin: float(batch_errors.mean()) for batch, batch_errors in errors_by_batch}


class HyQState(NamedTuple):
    policy: StepwiseQPolicy
    fit_count: int
    bellman_errors: dict[str, float]  # By buffer: the mean over the time steps at which it has rows.


class HyQ(Learner[HyQState]):
    @dataclass(frozen=True)
    class Config(OracleConfig):
        collection: Literal["episodes", "roll-in"] = "episodes"
        episodes: Count = 64  # Per iteration. Roll-in runs this many for each time step.
        epsilon: Share | None = None  # For "episodes". The default, 1/H, is one random action in each.

    def __init__(self, problem: TaskSpec, config: Config):
        if not problem.spaces.action.is_discrete:
            raise InputError(f"hyq needs a Discrete action space, not {problem.spaces.action.layout}.")
        self.spaces, self.horizon, self.config = problem.spaces, problem.finite_horizon(), config
        # Without normalization statistics: the first update fits them.
        self.oracle = build_oracle(self.spaces, Features.fit(self.spaces.observation, None), config)

    @property
    def collector(self) -> Collector:
        if self.config.collection == "roll-in":
            return RollInCollector(self.config.episodes, self.horizon, self.spaces.action)
        return EpisodeCollector(self.config.episodes, self.horizon)

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> HyQState:
        sources.require_steps("algo='deep-hyq'")
        return HyQState(StepwiseQPolicy(self.spaces, self.oracle, (None,) * self.horizon), 0, {})

    def update(self, state: HyQState, sources: MixedBuffer, rng: np.random.Generator) -> HyQState:
        oracle = state.policy.oracle if state.fit_count else fit_oracle_features(self.oracle, sources, rng)
        return self._fit_backward(state, oracle, fit_step, sources, rng)

    def policy(self, state: HyQState) -> StepwiseQPolicy:
        return state.policy

    def behaviour(self, state: HyQState) -> Policy:
        return self.create_behavior_policy(state.policy)

    def create_behavior_policy(self, policy: GreedyPolicy) -> Policy:
        """Return the behavior policy that adds this learner's exploration to the greedy `policy`."""
        greedy = RandomTies(policy)
        if self.config.collection == "roll-in":
            return greedy
        epsilon = 1 / self.horizon if self.config.epsilon is None else self.config.epsilon
        return EpsilonGreedy(greedy, self.spaces.action, epsilon)

    def metrics(self, state: HyQState) -> Metrics:
        return build_fit_metrics(state.fit_count, state.bellman_errors)

    def values(self, state: HyQState, policy_input: PolicyInput) -> np.ndarray:
        return state.policy.compute_best_values(policy_input)

    def _fit_backward(
        self, state: HyQState, oracle: Oracle, fit: Callable, sources: MixedBuffer, rng: np.random.Generator
    ) -> HyQState:
        """Refit f_H−1 … f_0 with `fit`, which has the signature of `fit_step`."""
        functions, errors, next_function = list(state.policy.functions), [], None
        for step in reversed(range(self.horizon)):
            if rows := sources.at_step(step):  # Otherwise the next time step's function is reused.
                next_function, step_errors = fit(oracle, rows, next_function, rng)
                errors.append(step_errors)
            functions[step] = next_function
        policy = StepwiseQPolicy(self.spaces, oracle, tuple(functions))
        return HyQState(policy, state.fit_count + len(errors), average_bellman_errors(errors))
