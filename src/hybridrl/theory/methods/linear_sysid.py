"""Agnostic system identification with a linear model."""

from dataclasses import dataclass

import numpy as np

from hybridrl.acting.collectors import EpisodeCollector
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import PolicyInput
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.dataset import Dataset
from hybridrl.theory import datasets, validation
from hybridrl.theory.driver import ExactLearner, Iterate, run_learner
from hybridrl.theory.linear_system import LinearSystem, solve_riccati
from hybridrl.theory.validation import Seed


def linear_system_identification(
    system: LinearSystem, log: Dataset, rounds: int, *, episodes: int = 1, seed: Seed = 0
) -> np.ndarray:
    """Ross and Bagnell (2012). Each iteration rolls out the current gains, then solves the Riccati equation
    for

        Â, B̂ = argmin  ½ E_log ‖x′ − Ax − Bu‖² + ½ E_replay ‖x′ − Ax − Bu‖²

    which under Gaussian noise is maximum likelihood. The costs are known. The offline dataset must excite the
    directions that the optimal gains use.

    Args:
        system: The system to control. The learner does not read its A and B.
        log: The offline dataset, such as one from `system.sample_log`.
        rounds: The number of online iterations.
        episodes: The number of episodes in each iteration.
        seed: An integer seed or a NumPy generator.

    Returns:
        The gains after 0, 1, … `rounds` iterations, of shape (rounds + 1, H, m, n).
    """
    table = datasets.validate_dataset(log).table
    shapes = (getattr(table.observations.get(""), "shape", ())[1:], table.actions.shape[1:])
    if shapes != ((system.states,), (system.controls,)):
        raise InputError(
            f"'log' must have states of size {system.states} and actions of size {system.controls}."
        )
    learner = _LinearSysId(
        system.q, system.r, system.horizon, validation.validate_integer("episodes", episodes)
    )
    return np.array(
        [
            state.policy
            for state, _ in run_learner(learner, system, log, rounds, episodes * system.horizon, seed)
        ]
    )


@dataclass(frozen=True)
class _LinearFeedbackPolicy:
    gains: np.ndarray

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        return np.einsum("rmn,rn->rm", self.gains[policy_input.steps], policy_input.observations[""])


class _LinearSysId(ExactLearner):
    """`Iterate.policy` is the gains K_h."""

    def __init__(self, q: np.ndarray, r: np.ndarray, horizon: int, episodes: int):
        self._q, self._r, self._horizon, self._collector = q, r, horizon, EpisodeCollector(episodes, horizon)

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        return Iterate(np.zeros((self._horizon, len(self._r), len(self._q))))

    def update(self, state: Iterate, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        weighted = [
            np.sqrt(weight) * np.hstack([rows.observations[""], rows.actions, rows.next_observations[""]])
            for _, rows, weight in sources.at_step(None)
        ]
        inputs, outputs = np.hsplit(np.vstack(weighted), [len(self._q) + len(self._r)])
        a, b = np.hsplit(np.linalg.lstsq(inputs, outputs)[0].T, [len(self._q)])
        return Iterate(solve_riccati(a, b, self._q, self._r, self._horizon), calls=state.calls + 1)

    def behaviour(self, state: Iterate) -> _LinearFeedbackPolicy:
        return _LinearFeedbackPolicy(state.policy)
