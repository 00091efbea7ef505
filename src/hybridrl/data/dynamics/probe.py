"""Simulator episodes that replay a dataset's actions, so that both sources cover the same states."""

from collections import Counter
from dataclasses import replace

import numpy as np

from hybridrl.core.spaces import ObservationDict
from hybridrl.core.transitions import Transitions
from hybridrl.data.dynamics.samples import Sample, encode_observations, get_leaves
from hybridrl.envs.factory import EnvFactory

_RANDOM_ACTION_PROBABILITY = 0.1  # Of a discrete action.
_ACTION_NOISE = 0.5  # In standard deviations of the dataset's actions.
_MAX_UNMATCHED_STEPS = 4  # A discrete episode is abandoned after so many steps outside the dataset's states.


class Probe:
    """Collects simulator steps. It needs only `reset` and `step`.

    Args:
        env_factory: The simulator.
        is_tabular: Whether observations recur exactly, so that the dataset's policy can be followed.
    """

    def __init__(self, env_factory: EnvFactory, is_tabular: bool):
        self._rng, self._spaces, self._is_tabular = np.random.default_rng(0), env_factory.spaces, is_tabular
        self._runner = env_factory.create_probe_runner(self._rng)
        self._batches: list[Transitions] = []
        self._replay_counts: Counter[int] = Counter()  # By segment of the guide.

    @property
    def step_count(self) -> int:
        return self._runner.steps_taken

    def collect(self, guide: Sample, total_steps: int, episode_length: int) -> Sample:
        """Step until `step_count` is `total_steps`, and return all steps so far.

        Args:
            guide: The rows whose actions are replayed, from the one that is nearest to each start state.
            total_steps: The limit on `step_count`.
            episode_length: The steps after which the simulator is reset.
        """
        runner, scales = self._runner, guide.states.std(axis=0) + 1e-6
        noise_scales = _ACTION_NOISE * guide.actions.std(axis=0)
        while self.step_count < total_steps:
            runner.start(1)
            row, unmatched_count = -1, 0
            for step in range(min(episode_length, total_steps - self.step_count)):
                policy_input = runner.get_policy_input()
                row += 1
                is_continued = step > 0 and row < len(guide) and not guide.is_first[row]
                if self._is_tabular or not is_continued:
                    state = self._encode(policy_input.observations)
                    if not (is_continued and (guide.states[row] == state).all()):
                        row = self._find_nearest_row(guide, state, scales, step)
                        unmatched_count += self._is_tabular and (guide.states[row] != state).any()
                action = self._perturb_action(guide.actions[[row]], noise_scales, policy_input.masks)
                self._batches.append(_drop_images(runner.step(action), guide))
                if not runner.active_count or unmatched_count >= _MAX_UNMATCHED_STEPS:
                    break
        self._batches = [Transitions.concatenate(self._batches)]
        return Sample.from_transitions(self._batches[0], self._spaces)

    def _encode(self, observations: ObservationDict) -> np.ndarray:
        return encode_observations(self._spaces, observations, np.zeros(1, int))[0]

    def _find_nearest_row(self, guide: Sample, state: np.ndarray, scales: np.ndarray, step: int) -> int:
        """Ties are broken by the time step, and then at random."""
        rows = np.arange(len(guide))
        if is_start := step == 0 and not self._is_tabular:
            rows = rows[guide.is_first]
            # One segment may be the nearest to every start state, and it would cover few of the others.
            counts = np.array([self._replay_counts[row] for row in guide.segment_ids[rows].tolist()])
            rows = rows[counts <= 2 * counts.mean()]
        distances = np.square((guide.states[rows] - state) / scales).sum(axis=1)
        rows = rows[distances == distances.min()]
        same_step_rows = rows[guide.steps[rows] == step]
        row = int(self._rng.choice(same_step_rows if len(same_step_rows) else rows))
        self._replay_counts[int(guide.segment_ids[row])] += is_start
        return row

    def _perturb_action(
        self, action: np.ndarray, noise_scales: np.ndarray, masks: np.ndarray | None
    ) -> np.ndarray:
        """Noise separates the effect of an action from that of the state in which the dataset takes it."""
        (leaf,), rng = self._spaces.action.leaves, self._rng
        low, high = (bound.reshape(leaf.shape) for bound in leaf.bounds)
        if leaf.kind == "real":
            action = action + noise_scales * rng.normal(size=action.shape)
        elif rng.random() < _RANDOM_ACTION_PROBABILITY:
            action = rng.integers(low, high + 1, action.shape)
        action = action.clip(low, high).astype(leaf.dtype)
        if masks is not None and masks.any() and not masks[0, action[0] - self._spaces.action.start]:
            action[0] = rng.choice(np.flatnonzero(masks[0])) + self._spaces.action.start
        return action


def _drop_images(rows: Transitions, guide: Sample) -> Transitions:
    if not guide.spaces.observation.has_images:
        return rows
    names = [leaf.name for leaf in get_leaves(guide.spaces)]
    observations, next_observations = (
        {name: parts[name] for name in names} for parts in (rows.observations, rows.next_observations)
    )
    return replace(rows, observations=observations, next_observations=next_observations)
