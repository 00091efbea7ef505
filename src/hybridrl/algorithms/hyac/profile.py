"""What `deep-hyac` infers from the offline dataset before training: its quality, precision and kind."""

from typing import NamedTuple

import numpy as np

from hybridrl.core.spaces import EnvSpaces, select
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.buffers.episode_statistics import summarize_episodes
from hybridrl.data.buffers.transition_buffers import Buffer
from hybridrl.nets.actions import scale_actions
from hybridrl.nets.position_control import find_position_indices, flatten_real_parts

_SAMPLE_SIZE = 4096
_MAX_REGRESSORS = 512
_ELITE_QUANTILE, _TOP_QUANTILE = 0.25, 0.8
_FEW_EPISODES = 10


class DatasetProfile(NamedTuple):
    elite_score: float  # An episode of either buffer is elite if its score is at least this.
    top_score: float  # An online episode exceeds the dataset if its score is above this.
    elite_rows: np.ndarray  # Sorted.
    value_range: tuple[float, float]
    has_terminations: bool
    scarcity: float  # 1 for up to 10 episodes, and then inversely proportional to their number.
    action_variance: float  # Of elite actions in [−1, 1], around their linear regression on the observation.
    has_sparse_rewards: bool
    has_only_terminal_rewards: bool
    position_indices: np.ndarray | None  # As from `find_position_indices`.

    @property
    def has_demonstrations(self) -> bool:
        """Whether the dataset shows what the rewards alone would hardly teach, so imitation must last."""
        return self.has_sparse_rewards or self.position_indices is not None


def profile_dataset(
    buffer: Buffer, spaces: EnvSpaces, discount: float, time_limit: int | None, reward_power: float
) -> DatasetProfile:
    """Return the profile of the offline dataset `buffer`. It depends on no seed, so resuming repeats it."""
    table, episodes = buffer.table, summarize_episodes(buffer, discount, time_limit, reward_power)
    scores = episodes.scores[episodes.episode_indices]  # By row, so that quantiles weight episodes by length.
    elite_score, top_score = np.quantile(scores, [_ELITE_QUANTILE, _TOP_QUANTILE], method="lower").tolist()
    is_tied = (episodes.scores == elite_score).sum() > 1  # As failures are under a sparse reward.
    if is_tied and elite_score == scores.min() < scores.max():
        elite_score = scores[scores > elite_score].min()
    elite_rows = episodes.rows[scores >= elite_score]

    observations, actions, next_observations = _sample_transitions(table, spaces, elite_rows)

    # A positive reward at most steps pays for survival, which is as informative as a dense reward.
    step_rewards, counts = np.unique(table.rewards[~table.terminations], return_counts=True)
    has_terminations = bool(table.terminations.any())
    is_sparse = len(step_rewards) == 2 or (len(step_rewards) == 1 and has_terminations)
    is_sparse = is_sparse and bool(step_rewards[counts.argmax()] <= 0)
    episode_count = max(len(episodes.lengths), len(buffer) / (time_limit or 1000))
    return DatasetProfile(
        elite_score,
        top_score,
        elite_rows,
        episodes.value_range,
        has_terminations,
        scarcity=min(1, _FEW_EPISODES / episode_count),
        action_variance=_compute_residual_variance(
            observations, scale_actions(spaces.action.leaves[0], actions, 0)
        ),
        has_sparse_rewards=is_sparse,
        has_only_terminal_rewards=is_sparse and not step_rewards.any(),
        position_indices=find_position_indices(observations, actions, next_observations),
    )


def has_position_control(table: TransitionTable, spaces: EnvSpaces) -> bool:
    """Return whether each action entry of `table` is a setpoint for an observation entry."""
    return find_position_indices(*_sample_transitions(table, spaces, len(table))) is not None


def _sample_transitions(
    table: TransitionTable, spaces: EnvSpaces, candidates: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return flat real observations, actions and next observations, of `candidates` as for `rng.choice`."""
    rows, space = np.random.default_rng(0).choice(candidates, _SAMPLE_SIZE), spaces.observation
    stores = {leaf.name: table.observations[leaf.name] for leaf in space.leaves if leaf.kind == "real"}
    observations, next_observations = (
        flatten_real_parts(space, select(stores, indices[rows])) if stores else np.zeros((len(rows), 0))
        for indices in (table.observation_indices, table.next_observation_indices)
    )
    return observations, table.actions[rows].reshape(len(rows), -1), next_observations


def _compute_residual_variance(inputs: np.ndarray, outputs: np.ndarray) -> float:
    """Return the mean squared error of a ridge regression of `outputs` on `inputs`."""
    inputs, outputs = inputs[:, :_MAX_REGRESSORS].astype(float), outputs - outputs.mean(0)
    inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-9)
    gram = inputs.T @ inputs + 1e-3 * len(inputs) * np.eye(inputs.shape[1])
    residuals = outputs - inputs @ np.linalg.solve(gram, inputs.T @ outputs)
    return float((residuals**2).mean())
