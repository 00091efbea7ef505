"""The check during training, in which the replay buffer replaces the probe. It takes no simulator steps."""

import numpy as np
from threadpoolctl import threadpool_limits

from hybridrl.core.spaces import EnvSpaces
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.buffers.transition_buffers import Buffer
from hybridrl.data.dynamics.check import create_comparator, describe_mismatch, is_tabular
from hybridrl.data.dynamics.diagnosis import TERMINATION_CAUSE, diagnose
from hybridrl.data.dynamics.samples import Sample, sample_table
from hybridrl.data.dynamics.terminations import compare_terminations, sample_terminations

_FIRST_STEPS = 8192
_MIN_EPISODES = 12
_MODEL_ROWS, _TABULAR_ROWS = 256, 2048
_MAX_SEGMENTS = 32
_LOGGED_SEGMENT_LENGTH = 8
_MIN_SCORE = 1.5  # Above the probe's threshold, since the policies differ and the test is repeated.


def is_comparison_due(previous_steps: int, steps: int) -> bool:
    """Whether the online steps passed `_FIRST_STEPS` times a power of 4."""
    previous_level, level = (
        (2 * count // _FIRST_STEPS).bit_length() // 2 for count in (previous_steps, steps)
    )
    return level > previous_level


def compare_with_experience(
    table: TransitionTable, replay: Buffer, spaces: EnvSpaces, uses_steps: bool, compares_rewards: bool
) -> str | None:
    """Return a message if two samples in turn show that the dataset disagrees with the online transitions.

    Args:
        table: The offline dataset.
        replay: The online transitions.
        spaces: The spaces of both.
        uses_steps: Whether the time step is a part of the state, as in a task with a horizon.
        compares_rewards: Whether both sources hold the environment's rewards.
    """
    rows, rng, message = replay.rows(), np.random.default_rng(0), None
    assert replay.table.episode_ids is not None
    if len(rows) < _MODEL_ROWS:
        return None
    with threadpool_limits(1, "blas"):
        for _ in range(2):
            # One segment of each episode, so that a held-out segment shares no hidden state with another.
            shuffled = rng.choice(rows, min(len(rows), 4096), replace=False)
            first_rows = shuffled[
                np.sort(np.unique(replay.table.episode_ids[shuffled], return_index=True)[1])
            ]
            if len(first_rows) < _MIN_EPISODES:
                return None
            row_count, segment_count = (
                (_TABULAR_ROWS, _TABULAR_ROWS // 8) if is_tabular(spaces) else (_MODEL_ROWS, _MAX_SEGMENTS)
            )
            first_rows = first_rows[:segment_count]
            simulated = Sample.from_table(replay.table, spaces, first_rows, row_count // len(first_rows))
            logged = sample_table(table, spaces, None, _LOGGED_SEGMENT_LENGTH, rng)
            if not compares_rewards:
                logged = logged.omit_rewards()
            comparator = create_comparator(
                simulated, logged, uses_steps and table.steps is not None, replays_dataset=False
            )
            comparison = comparator.compare(logged)
            if comparison.max_score >= _MIN_SCORE:
                diagnosis = diagnose(comparator, logged, simulated, may_reread=False)
                message = describe_mismatch(diagnosis.comparison, diagnosis.cause or "other dynamics")
                continue
            if is_tabular(spaces):
                return None
            termination = compare_terminations(
                sample_terminations(table, None, spaces, rng),
                sample_terminations(replay.table, rows, spaces, rng),
            )
            if not termination.is_mismatch:
                return None
            message = describe_mismatch(comparison._replace(termination=termination), TERMINATION_CAUSE)
    return message
