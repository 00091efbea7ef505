"""Hybrid actor-critic: a softmax policy over discrete actions, and any oracle for its critic.

Zhou, Sekhari, Song and Sun, "Offline Data Enhanced On-Policy Policy Gradient with Provable Guarantees", 2023.
Each iteration rolls out π. With β the offline ratio, y the rollout's returns and f_H = 0, for h = H−1 … 0:

    f_h = argmin_f  β · E_offline,h[(f(s, a) − r − f_h+1(s′, π))²] + (1 − β) · E_rollout,h[(f(s, a) − y)²]
    π_h ∝ π_h · exp(η f_h)

The returns need no bootstrapping, so the critic stays accurate if its class is not Bellman complete.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hybridrl.acting.collectors import EpisodeCollector
from hybridrl.acting.stepwise import apply_by_step
from hybridrl.algorithms.hyq import fit_oracle_features, fit_step
from hybridrl.algorithms.learner import Learner, Metrics, TaskSpec, average_bellman_errors, build_fit_metrics
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.settings import Count, Positive
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.rollout import OnPolicyMixedBuffer, apply_bellman_backup
from hybridrl.nets.distributions import Softmax
from hybridrl.nets.features import Features
from hybridrl.oracles.catalogue import build_oracle
from hybridrl.oracles.oracle import Oracle, OracleConfig, Regression
from hybridrl.oracles.policy import QFunction, StepwiseQPolicy
from hybridrl.oracles.tabular import find_unique

_MIN_REGRESSION_ROWS = 256  # Inputs are repeated up to this, or regularization would dominate the fit.


@dataclass(frozen=True)
class SoftmaxPolicy:
    logits: StepwiseQPolicy

    def get_distribution(self, policy_input: PolicyInput) -> Softmax:
        return Softmax.from_outputs(self.logits.values(policy_input), policy_input.masks)

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        return self.get_distribution(policy_input).choose(self.logits.spaces.action, rng)


def compute_state_values(
    policy: SoftmaxPolicy, critics: Sequence[QFunction | None], policy_input: PolicyInput
) -> np.ndarray:
    """Return f_h(s, π) for each row, which is 0 from the horizon on."""
    oracle = policy.logits.oracle

    def compute_step_values(step: int, rows: PolicyInput) -> np.ndarray:
        if step == len(critics) or (critic := critics[step]) is None:
            return np.zeros(len(rows.steps))
        values = critic.values(oracle, oracle.encode(rows.observations)).clip(critic.low, critic.high)
        return (np.exp(policy.get_distribution(rows).log_probabilities) * values).sum(1)

    return apply_by_step(policy_input, len(critics), compute_step_values)


def apply_softmax_update(
    oracle: Oracle,
    logits: QFunction | None,
    critic: QFunction,
    step_size: float,
    inputs: np.ndarray,
    rng: np.random.Generator,
) -> QFunction:
    """Fit logits + η f at `inputs` with one function of the class. A table or a linear class is exact."""
    inputs = inputs.repeat(math.ceil(_MIN_REGRESSION_ROWS / len(inputs)), axis=0)
    target_logits = step_size * critic.values(oracle, inputs) + (
        logits.values(oracle, inputs) if logits else 0
    )
    target_logits -= target_logits.mean(1, keepdims=True)  # The softmax is invariant to this offset.
    states, actions = np.indices(target_logits.shape).reshape(2, -1)
    low, high = float(target_logits.min()), float(target_logits.max())
    targets, weights = (
        (target_logits.ravel() - low) / (high - low or 1),
        np.full(target_logits.size, 1 / target_logits.size),
    )
    model = oracle.fit(Regression(inputs[states], actions, targets, weights), logits and logits.model, rng)
    return QFunction(model, low, high)


def _find_unique_rows(inputs: np.ndarray) -> np.ndarray:
    """Rows are compared as bytes, which is several times faster than `np.unique` along an axis."""
    if inputs.ndim == 1:
        return find_unique(inputs)[0]
    as_bytes = np.ascontiguousarray(inputs).view(f"V{inputs[0].nbytes}")
    return inputs[np.unique(as_bytes.ravel(), return_index=True)[1]]


class HacState(NamedTuple):
    logits: StepwiseQPolicy
    critics: tuple[QFunction | None, ...]
    rows_seen: int
    fit_count: int
    bellman_errors: dict[str, float]  # By buffer: the mean over the time steps at which it has rows.


class Hac(Learner[HacState]):
    offline_rounds = 20
    on_policy = True

    @dataclass(frozen=True)
    class Config(OracleConfig):
        episodes: Count = 64  # Per iteration.
        step_size: Positive = 4.0  # η times the largest value range of any time step.
        policy_states: Count = 4096  # The maximum number of unique states in one fit of the logits.

    def __init__(self, problem: TaskSpec, config: Config):
        if not problem.spaces.action.is_discrete:
            raise InputError("hac needs a Discrete action space. For others, use algo='hnpg'.")
        self.spaces, self.horizon, self.config = problem.spaces, problem.finite_horizon(), config
        self._oracle = build_oracle(self.spaces, Features.fit(self.spaces.observation, None), config)

    @property
    def collector(self) -> EpisodeCollector:
        return EpisodeCollector(self.config.episodes, self.horizon)

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> HacState:
        sources.require_steps("algo='hnpg'")
        unfitted = (None,) * self.horizon
        return HacState(StepwiseQPolicy(self.spaces, self._oracle, unfitted), unfitted, 0, 0, {})

    def update(self, state: HacState, sources: MixedBuffer, rng: np.random.Generator) -> HacState:
        if not state.fit_count:
            oracle = fit_oracle_features(self._oracle, sources, rng)
            state = state._replace(logits=replace(state.logits, oracle=oracle))
        return self._improve_policy(self._fit_critics(state, sources, rng), sources, rng)

    def policy(self, state: HacState) -> StepwiseQPolicy:
        return state.logits

    def behaviour(self, state: HacState) -> Policy:
        return SoftmaxPolicy(state.logits)

    def metrics(self, state: HacState) -> Metrics:
        return build_fit_metrics(state.fit_count, state.bellman_errors)

    def values(self, state: HacState, policy_input: PolicyInput) -> np.ndarray:
        return compute_state_values(SoftmaxPolicy(state.logits), state.critics, policy_input)

    def _fit_critics(self, state: HacState, sources: MixedBuffer, rng: np.random.Generator) -> HacState:
        critics, errors = list(state.critics), []
        # `critics` is updated in place, so `values` uses each new fit.
        values = functools.partial(compute_state_values, SoftmaxPolicy(state.logits), critics)
        buffer = OnPolicyMixedBuffer.since(state.rows_seen, sources, values, discount=1, trace=1)
        for step in reversed(range(self.horizon)):
            if batches := buffer.at_step(step):
                # With the future values added to the rewards, this is Hy-Q's fit of a last time step.
                batches = [
                    batch._replace(transitions=apply_bellman_backup(batch.transitions, values, 1))
                    for batch in batches
                ]
                critics[step], step_errors = fit_step(state.logits.oracle, batches, None, rng)
                errors.append(step_errors)
        return HacState(
            state.logits,
            tuple(critics),
            sources.replay.insert_count,
            state.fit_count + len(errors),
            average_bellman_errors(errors),
        )

    def _improve_policy(self, state: HacState, sources: MixedBuffer, rng: np.random.Generator) -> HacState:
        oracle, logits = state.logits.oracle, list(state.logits.functions)
        max_range = max((critic.high - critic.low for critic in state.critics if critic), default=0)
        for step, critic in enumerate(state.critics):
            # Earlier iterations' states are included, or a table would lose their logits.
            if max_range and critic and (batches := sources.at_step(step)):
                inputs = np.concatenate([oracle.encode(rows.observations) for _, rows, _ in batches])
                inputs = rng.permutation(_find_unique_rows(inputs))[: self.config.policy_states]
                step_size = self.config.step_size / max_range
                logits[step] = apply_softmax_update(oracle, logits[step], critic, step_size, inputs, rng)
        return state._replace(logits=replace(state.logits, functions=tuple(logits)))
