"""The check before training: it probes the simulator in stages, until the evidence is clear."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from hybridrl.core.spaces import EnvSpaces
from hybridrl.data.dataset import Dataset
from hybridrl.data.dynamics.comparison import UNCONFIRMED_SCORE, Comparator, Comparison, Discrepancy
from hybridrl.data.dynamics.continuous import ModelComparator
from hybridrl.data.dynamics.diagnosis import TERMINATION_CAUSE, Diagnosis, diagnose, is_right_as_stored
from hybridrl.data.dynamics.probe import Probe
from hybridrl.data.dynamics.readings import Reading, apply_readings, apply_to_sample, may_be_normalized
from hybridrl.data.dynamics.samples import Sample, sample_table
from hybridrl.data.dynamics.start_states import compare_start_states, compute_outside_fraction
from hybridrl.data.dynamics.tabular import TabularComparator
from hybridrl.data.dynamics.terminations import MIN_TERMINATIONS, compare_terminations, sample_terminations
from hybridrl.envs.factory import EnvFactory

type Status = Literal["consistent", "inconsistent", "untested"]


class _Stage(NamedTuple):
    total_steps: int
    episode_length: int


MAX_STEPS = 2000
_EPISODIC_STAGES = (_Stage(96, 8), _Stage(256, 10), _Stage(512, 16))
_STREAM_STAGES = (_Stage(96, 8), _Stage(256, 16), _Stage(512, 32))
_HIDDEN_STATE_STAGE = _Stage(1536, 32)
_TABULAR_STAGES = (_Stage(96, 200), _Stage(256, 200), _Stage(1024, 200))
_TERMINATION_STAGE = _Stage(400, 50)  # In addition to the steps so far.
_CLOCK_ROWS = 4096
_SOURCE_SEGMENT_LENGTH = 10
_MIN_DATASET_ROWS = 12
_MIN_START_COUNT = 5  # With fewer episodes, rows are compared whatever their time step.
_SUSPICIOUS_SCORE = 0.7
_CLEAR_SCORE = 3.0
_NOISE_SCORE, _CLEAR_NOISE_SCORE = 0.78, 1.15  # Between them, hidden state calls for the last stage.
# The second form is what releases up to 0.5.0 stored in a run's problems.
_MISMATCH_PATTERN = re.compile(r"The dataset's (\w+ differ from the simulator's|reward scale differs)")


@dataclass(frozen=True)
class DynamicsReport:
    """The result of the check.

    Args:
        status: Whether the dataset, under `readings`, agrees with the simulator.
        steps: The simulator steps that the check took.
        readings: The transformations that the dataset clearly needs.
        mismatch: The message, with the likely cause, if `status` is "inconsistent".
        is_misread: Whether the dataset's rows are clearly not the transitions that were recorded.
        affects_only_rewards: Whether a learner that ignores the dataset's rewards is unaffected.
        start_state_problem: The message if the start states differ.
    """

    status: Status = "untested"
    steps: int = 0
    readings: tuple[Reading, ...] = ()
    mismatch: str | None = None
    is_misread: bool = False
    affects_only_rewards: bool = False
    start_state_problem: str | None = None

    @property
    def problems(self) -> list[str]:
        return [
            *(reading.note for reading in self.readings),
            *filter(None, (self.mismatch, self.start_state_problem)),
        ]


def check_dynamics(
    dataset: Dataset,
    env_factory: EnvFactory,
    max_steps: int = MAX_STEPS,
    routine_steps: int | None = None,
    may_reread: bool = True,
    compares_rewards: bool = True,
) -> tuple[Dataset, DynamicsReport]:
    """Compare `dataset` with the simulator. Return it under the readings that it needs, and the report.

    Args:
        dataset: A dataset that was loaded with the environment's spaces.
        env_factory: The simulator.
        max_steps: The limit on simulator steps. Below 96, the result is "untested".
        routine_steps: The limit while nothing is suspicious, from which the first 96 steps are exempt,
            and so is a stream, whose hidden state takes more steps to model.
            If None, further steps also refine the comparison of rewards and of terminations.
        may_reread: If false, a reading that fits is named as the cause and not applied.
        compares_rewards: If false, the dataset's rewards are ignored.
    """
    prober = _Prober(dataset, env_factory, compares_rewards and dataset.has_rewards)
    stages = [stage for stage in prober.stages if stage.total_steps <= max_steps]
    if not stages or len(dataset) < _MIN_DATASET_ROWS:
        return dataset, DynamicsReport()
    with threadpool_limits(1, "blas"):  # Threads only slow matrices of this size.
        diagnosis = prober.run_stages(stages, routine_steps, may_reread)
        if routine_steps is None and not (diagnosis.cause or diagnosis.readings):
            diagnosis = prober.add_termination_check(diagnosis, max_steps)
        if len(dataset.sources) > 1:
            diagnosis = diagnosis._replace(readings=prober.exclude_right_sources(diagnosis.readings))
    return apply_readings(dataset, diagnosis.readings), _build_report(
        diagnosis, dataset, prober.logged, prober.simulated
    )


class _Prober:
    """Alternates between stepping the simulator and comparing. It keeps the latest sample of each source."""

    logged: Sample
    simulated: Sample
    _comparator: Comparator

    def __init__(self, dataset: Dataset, env_factory: EnvFactory, compares_rewards: bool):
        self._compares_rewards = compares_rewards
        self._dataset, self._rng, self._is_tabular = (
            dataset,
            np.random.default_rng(0),
            is_tabular(dataset.spaces),
        )
        self._probe, index = Probe(env_factory, self._is_tabular), dataset.episode_index
        # A stream's steps are counted from arbitrary rows, not from resets.
        self._is_stream = any(source.episodes.is_stream for source in dataset.sources)
        self._has_steps = dataset.table.steps is not None and not self._is_stream
        start_rows = index.first_rows[(index.first_steps == 0) & (index.row_counts > 0)]
        is_episodic = self._has_steps and len(start_rows) >= _MIN_START_COUNT
        self._start_rows = start_rows if is_episodic else None
        self._uses_steps = (self._has_steps and bool(env_factory.horizon)) or (
            is_episodic and not self._is_tabular
        )
        self.stages = (
            _TABULAR_STAGES
            if self._is_tabular
            else (*(_EPISODIC_STAGES if is_episodic else _STREAM_STAGES), _HIDDEN_STATE_STAGE)
        )

    def run_stages(self, stages: list[_Stage], routine_steps: int | None, may_reread: bool) -> Diagnosis:
        """Return the diagnosis of the first stage that settles it. The arguments are `check_dynamics`'s."""
        previous: Diagnosis | None = None
        suspects: list[Reading] = []
        for stage, next_stage in itertools.pairwise([*stages, stages[-1]]):
            self.logged = logged = self._sample_dataset(stage.episode_length)
            if suspects:  # Half of the new steps test those readings on the states that they lead to.
                half = (self._probe.step_count + stage.total_steps) // 2
                self._probe.collect(apply_to_sample(logged, suspects), half, stage.episode_length)
            self.simulated = simulated = self._probe.collect(logged, *stage)
            self._comparator = create_comparator(simulated, logged, self._uses_steps, replays_dataset=True)
            diagnosis = diagnose(self._comparator, logged, simulated, may_reread)
            comparison, suspects = (
                diagnosis.comparison,
                [*diagnosis.readings, *filter(None, [diagnosis.suspect])],
            )
            is_precise = comparison.dynamics.is_precise or not logged.observations
            if not suspects and may_be_normalized(logged) and not (is_precise and comparison.max_score < 1):
                suspects = [Reading("normalized_actions")]
            if suspects or comparison.max_score >= _SUSPICIOUS_SCORE:
                is_done = _is_confirmed(diagnosis, previous) and (
                    is_precise or comparison.max_score >= _CLEAR_SCORE
                )
            elif routine_steps is None:
                is_done = is_precise and (comparison.reward.is_precise or not self._compares_rewards)
            else:
                is_done = is_precise or (next_stage.total_steps > routine_steps and not self._is_stream)
            needs_long_probe = (
                comparison.dynamics.has_hidden_state
                and _NOISE_SCORE <= (comparison.dynamics.score or 0) < _CLEAR_NOISE_SCORE
            )
            if is_done or (next_stage == _HIDDEN_STATE_STAGE and not needs_long_probe):
                break
            previous = diagnosis
        return diagnosis

    def add_termination_check(self, diagnosis: Diagnosis, max_steps: int) -> Diagnosis:
        """Run longer episodes, if the dataset terminates. Training learns the same from its own episodes."""
        dataset, total_steps = self._dataset, self._probe.step_count + _TERMINATION_STAGE.total_steps
        if (
            total_steps > max_steps
            or dataset.terminated < MIN_TERMINATIONS
            or self._is_tabular
            or not self.logged.observations
        ):
            return diagnosis
        length = _TERMINATION_STAGE.episode_length
        self.simulated = self._probe.collect(self._sample_dataset(length), total_steps, length)
        termination = compare_terminations(
            sample_terminations(dataset.table, None, dataset.spaces, self._rng), self.simulated
        )
        if not termination.is_mismatch:
            return diagnosis
        return Diagnosis((), diagnosis.comparison._replace(termination=termination), TERMINATION_CAUSE)

    def exclude_right_sources(self, readings: Sequence[Reading]) -> tuple[Reading, ...]:
        """Test `readings` on each source alone, since a small one hardly affects the dataset's sample."""
        excluded: list[list[int]] = [[] for _ in readings]
        for index, source in enumerate(self._dataset.sources if readings else ()):
            if not len(table := source.resolved.table):
                continue
            start_rows = None
            if self._start_rows is not None and table.steps is not None and (table.steps == 0).any():
                start_rows = np.flatnonzero(table.steps == 0)
            sample = sample_table(table, source.spaces, start_rows, _SOURCE_SEGMENT_LENGTH, self._rng)
            for reading, indices in zip(readings, excluded, strict=True):
                if is_right_as_stored(self._comparator, sample, reading):
                    indices.append(index)
                else:
                    sample = reading.apply_to_sample(sample)
        return tuple(
            reading._replace(excluded_sources=tuple(indices))
            for reading, indices in zip(readings, excluded, strict=True)
        )

    def _sample_dataset(self, length: int) -> Sample:
        sample = sample_table(self._dataset.table, self._dataset.spaces, self._start_rows, length, self._rng)
        sample = sample if self._compares_rewards else sample.omit_rewards()
        return sample if self._has_steps else replace(sample, steps=np.full(len(sample), -1))


def _is_confirmed(diagnosis: Diagnosis, previous: Diagnosis | None) -> bool:
    """Whether two stages in turn have the same finding."""
    findings = [item and (item.readings, item.suspect, item.cause is None) for item in (diagnosis, previous)]
    return findings[0] == findings[1] and bool(diagnosis.readings or diagnosis.cause)


def is_tabular(spaces: EnvSpaces) -> bool:
    leaves = (*spaces.observation.leaves, *spaces.action.leaves)
    return all(leaf.kind in ("categorical", "binary") for leaf in leaves)


def create_comparator(
    simulated: Sample, logged: Sample, uses_steps: bool, replays_dataset: bool
) -> Comparator:
    """Return the comparator for the samples' spaces. The arguments are those of `ModelComparator`."""
    if is_tabular(logged.spaces):
        return TabularComparator(simulated, uses_steps, replays_dataset)
    return ModelComparator(simulated, logged, uses_steps, replays_dataset)


def describe_mismatch(comparison: Comparison, cause: str) -> str:
    """Return the message for the first outcome of `comparison` that is a mismatch."""
    subject, discrepancy = next(item for item in comparison.discrepancies.items() if item[1].is_mismatch)
    return (
        f"The dataset's {subject} differ from the simulator's: {discrepancy.detail}. "
        f"The likely cause: {cause}."
    )


def find_mismatch(problems: Sequence[str]) -> str | None:
    """Return the message of `describe_mismatch` among a run's `problems`, if there is one."""
    return next(filter(_MISMATCH_PATTERN.match, problems), None)


def _build_report(
    diagnosis: Diagnosis, dataset: Dataset, logged: Sample, simulated: Sample
) -> DynamicsReport:
    comparison = diagnosis.comparison
    logged = apply_to_sample(logged, diagnosis.readings)
    report = DynamicsReport(
        "untested",
        len(simulated),
        diagnosis.readings,
        start_state_problem=compare_start_states(logged, simulated),
    )
    if (
        (fraction := compute_outside_fraction(logged)) > 0.5
        and not compute_outside_fraction(simulated)
        and (comparison.dynamics.score is None or comparison.dynamics.is_mismatch)
    ):
        detail = f"{fraction:.0%} of its start states lie outside the observation space"
        comparison = Comparison(Discrepancy(np.inf, detail=detail))
        diagnosis = diagnosis._replace(
            cause="its observations have other units, or their columns another order", is_misread=True
        )
    elif (
        comparison.reward.is_mismatch
        and not comparison.dynamics.is_mismatch
        and _are_rewards_a_clock(dataset)
    ):
        diagnosis = diagnosis._replace(
            cause="its reward column is a clock or a running total, since it never decreases", is_misread=True
        )
    if diagnosis.cause is None:
        is_unknown = comparison.dynamics.score is None or UNCONFIRMED_SCORE in (
            comparison.dynamics.score,
            comparison.reward.score,
        )
        return replace(report, status="untested" if is_unknown else "consistent")
    return replace(
        report,
        status="inconsistent",
        mismatch=describe_mismatch(comparison, diagnosis.cause),
        is_misread=diagnosis.is_misread,
        affects_only_rewards=not (comparison.dynamics.is_mismatch or comparison.termination.is_mismatch),
    )


def _are_rewards_a_clock(dataset: Dataset) -> bool:
    """Whether the first source's rewards rise steadily, even from one episode to the next."""
    episodes = dataset.sources[0].episodes
    if episodes.rewards is None:
        return False
    file_order = episodes.rows[:_CLOCK_ROWS].argsort()
    rewards = episodes.rewards[file_order].astype(float)
    changes = np.diff(rewards)
    return (
        len(dataset.episode_lengths) > 2
        and bool((changes >= 0).all())
        and (changes > 0).sum() > max(10, 0.005 * len(changes))
    )
