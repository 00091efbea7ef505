"""Inverse RL on `Discrete` observations: estimate the transitions from both buffers, and solve exactly.

The equations are in `irl_exact.py`. The offline dataset is the expert's. Online steps only improve the model.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import scipy.sparse
from annotated_types import Interval

from hybridrl.acting.collectors import StepCollector
from hybridrl.acting.policies import Boltzmann, EpsilonGreedy
from hybridrl.algorithms.irl import IrlMethodConfig, require_demonstrations
from hybridrl.algorithms.irl_exact import Dynamics, fit_reward
from hybridrl.algorithms.learner import Learner, Metrics, TaskSpec
from hybridrl.core.action_masks import resolve_empty_masks
from hybridrl.core.protocols import Policy
from hybridrl.core.settings import Count, Positive, Share
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.nets.features import Features
from hybridrl.nets.reward import LearnedReward
from hybridrl.oracles.oracle import OracleConfig
from hybridrl.oracles.policy import QFunction, StepwiseQPolicy
from hybridrl.oracles.tabular import Tabular

_NO_FEATURES = Features({}, {})


@dataclass(frozen=True)
class TabularIrlConfig(IrlMethodConfig):
    discount: Annotated[float, Interval(ge=0, lt=1)] = 0.99
    prior: Positive = 0.1  # The precision of the reward prior, relative to the whole dataset's likelihood.
    iterations: Count = 100  # Of L-BFGS, in each update.
    round_steps: Count = 2000
    epsilon: Share = 0.2


class TabularIrlState(NamedTuple):
    rewards: np.ndarray  # (states, actions)
    q_values: np.ndarray
    updates: int = 0
    loss: float = 0.0


class TabularIrl(Learner[TabularIrlState]):
    Config = TabularIrlConfig
    default_steps = 20_000
    needs_rewards = False

    def __init__(self, problem: TaskSpec, config: TabularIrlConfig):
        self.config, self._spaces = config, problem.spaces
        self._shape = (problem.spaces.observation.count, problem.spaces.action.count)

    @property
    def collector(self) -> StepCollector:
        return StepCollector(8, self.config.round_steps)

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> TabularIrlState:
        require_demonstrations(sources)
        return TabularIrlState(*np.zeros((2, *self._shape)))

    def update(
        self, state: TabularIrlState, sources: MixedBuffer, rng: np.random.Generator
    ) -> TabularIrlState:
        config = self.config
        batches = [source.table.take(source.rows()) for source in sources.sources.values()]
        visits = np.bincount(self._get_cell_indices(batches[0]), minlength=np.prod(self._shape)).reshape(
            self._shape
        )
        dynamics = self._estimate_dynamics(batches)
        initial_rewards = state.rewards if state.updates else None
        solution = fit_reward(dynamics, visits, config.prior, config.iterations, initial_rewards)
        loss = float(-(visits * solution.log_policy).sum() / visits.sum())
        return TabularIrlState(solution.rewards, solution.q_values, state.updates + 1, loss)

    def policy(self, state: TabularIrlState) -> StepwiseQPolicy:
        model = {"states": np.arange(self._shape[0]), "table": state.q_values}
        oracle = Tabular(self._spaces, _NO_FEATURES, OracleConfig())
        return StepwiseQPolicy(self._spaces, oracle, (QFunction(model, 0.0, 1.0),))

    def behaviour(self, state: TabularIrlState) -> Policy:
        return EpsilonGreedy(Boltzmann(self.policy(state), 1.0), self._spaces.action, self.config.epsilon)

    def metrics(self, state: TabularIrlState) -> Metrics:
        return {"updates": state.updates, "likelihood_loss": state.loss}

    def learned_reward(self, state: TabularIrlState) -> LearnedReward:
        table = np.tile(state.rewards, 2).astype(np.float32)  # The same with and without termination.
        head = {"weight": table, "bias": np.zeros(table.shape[1], np.float32)}
        return LearnedReward(self._spaces, _NO_FEATURES, {"head": head})

    def _get_cell_indices(self, rows: Transitions) -> np.ndarray:
        states = self._spaces.observation.index_of(rows.observations[""].astype(int))
        return states * self._shape[1] + self._spaces.action.index_of(rows.actions)

    def _estimate_dynamics(self, batches: list[Transitions]) -> Dynamics:
        """An untried action is assumed to terminate the episode."""
        (state_count, action_count), index_of = self._shape, self._spaces.observation.index_of
        rows = Transitions.concatenate(batches)
        cells, continues = self._get_cell_indices(rows), ~rows.terminations
        visit_counts = np.bincount(cells, minlength=state_count * action_count)
        entries = cells[continues], index_of(rows.next_observations[""][continues].astype(int))
        transitions = scipy.sparse.csr_array(
            (1 / visit_counts[entries[0]], entries), (state_count * action_count, state_count)
        )
        allowed = np.ones(self._shape, bool)
        for batch in batches:
            if batch.action_masks is not None:
                allowed[self._get_cell_indices(batch) // action_count] = batch.action_masks
        allowed = resolve_empty_masks(allowed) | (visit_counts.reshape(self._shape) > 0)
        return Dynamics(transitions, allowed, self.config.discount)
