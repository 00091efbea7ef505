"""Comparison by counting, where observations and actions are discrete and so recur exactly.

A policy that depends on hidden state changes the frequencies of outcomes, but cannot make an impossible one
occur. So only outcomes that the simulator never gave are evidence. Frequencies count on an episode's first
step, and if no outcome in the dataset ever varies.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from hybridrl.data.dynamics.comparison import Comparison, Discrepancy
from hybridrl.data.dynamics.samples import Sample

_MIN_ROWS = 12
_MIN_REPEATS = 10  # The visits that make one (observation, action) pair evidence on its own.
_MIN_UNSEEN_FRACTION = 0.05
_MIN_LOG_LIKELIHOOD_RATIO = 12.0
_MAX_OUTCOME_EVIDENCE = 5.0
_OUTCOME_NAMES = ("next observation", "reward", "termination flag")

type _Counts = dict[Hashable, Counter[Any]]  # Of the outcomes of each (observation, action) pair.


class _OutcomeCounts:
    """The values of one outcome that the simulator gave for each (observation, action) pair."""

    def __init__(self, pairs: list[Hashable], outcomes: list[Any], tolerance: float | None = None):
        self.counts, self._tolerance = _count_outcomes(pairs, outcomes), tolerance
        repeated = [counts for counts in self.counts.values() if counts.total() > 1]
        repeat_count = sum(counts.total() - 1 for counts in repeated)
        random_fraction = sum(len(counts) > 1 for counts in repeated) / max(len(repeated), 1)
        self.is_deterministic = not random_fraction and repeat_count >= 2 * _MIN_REPEATS
        # The Good-Turing probability of an unseen outcome, times the chance that the pair is random.
        prior = min(1.0, 2 * random_fraction + 1 / (repeat_count + 1))
        self.unseen_chances = {
            pair: (prior if len(counts) == 1 else 1)
            * (list(counts.values()).count(1) + 0.5)
            / (counts.total() + 0.5)
            for pair, counts in self.counts.items()
        }

    def is_unseen(self, pair: Hashable, outcome: Any) -> bool:
        if outcome in (counts := self.counts[pair]) or self._tolerance is None:
            return outcome not in counts
        return all(abs(outcome - other) > self._tolerance for other in counts)

    def compute_error(self, pair: Hashable, outcome: Any) -> float:
        """Return an error whose mean square is about 1 if the outcome comes from the simulator."""
        if outcome is None or pair not in self.counts:
            return math.nan
        return self.unseen_chances[pair] ** -0.5 if self.is_unseen(pair, outcome) else 0.0

    def compare(self, pairs: list[Hashable], outcomes: list[Any], outcome_name: str) -> Discrepancy:
        logged = {
            pair: counts for pair, counts in _count_outcomes(pairs, outcomes).items() if pair in self.counts
        }
        totals = np.array([counts.total() for counts in logged.values()])
        if totals.sum() < _MIN_ROWS:
            return Discrepancy()
        unseen = np.array(
            [
                sum(count for outcome, count in counts.items() if self.is_unseen(pair, outcome))
                for pair, counts in logged.items()
            ]
        )
        # Each pair counts once, and the sum is tested as a Poisson count.
        observed, expected = (unseen / totals).sum(), sum(self.unseen_chances[pair] for pair in logged)
        evidence = (
            observed * math.log(observed / expected) - observed + expected if observed > expected else 0.0
        )
        score = min(evidence / _MIN_LOG_LIKELIHOOD_RATIO, observed / len(logged) / _MIN_UNSEEN_FRACTION)
        if self.is_deterministic:
            repeats = np.minimum([self.counts[pair].total() for pair in logged], 2 * totals)
            score = max(score, repeats[unseen == totals].max(initial=0) / _MIN_REPEATS)
        detail = (
            f"{unseen.sum():,} of {totals.sum():,} comparable rows have a {outcome_name} that the "
            "simulator never gave for the same observation and action"
        )
        is_precise = self.is_deterministic and not unseen.any() and 2 * totals.sum() > len(pairs)
        return Discrepancy(float(score), bool(is_precise), detail)


class TabularComparator:
    """A `Comparator` for discrete tasks.

    Args:
        simulated: The simulator's steps.
        uses_steps: Whether the time step is a part of the state.
        replays_dataset: Whether `simulated` took the dataset's actions. Only then do both sources have
            similar hidden states, so that the exact test of unseen outcomes is valid.
    """

    def __init__(self, simulated: Sample, uses_steps: bool, replays_dataset: bool):
        self._uses_steps, self._replays_dataset = uses_steps, replays_dataset
        pairs, (next_states, rewards, flags) = self._list_pairs(simulated), _list_outcomes(simulated)
        reward_counts = _count_outcomes(pairs, rewards)
        self._mean_rewards = {
            pair: np.mean(list(counts.elements())) for pair, counts in reward_counts.items()
        }
        tolerance = 1e-3 * abs(simulated.rewards).mean()
        if len(set(rewards)) > len(rewards) / 4:  # Real-valued noise never repeats a reward.
            tolerance += 2 * max(np.ptp(list(counts)) for counts in reward_counts.values())
        self._outcomes = (
            _OutcomeCounts(pairs, next_states),
            _OutcomeCounts(pairs, rewards, tolerance),
            _OutcomeCounts(pairs, flags),
        )
        # In a stochastic task, the next observation often determines the reward.
        self._rewards_by_transition = _OutcomeCounts(
            list(zip(pairs, next_states, strict=True)), rewards, tolerance
        )
        self._continuing_counts = _count_continuing_outcomes(simulated, pairs, next_states)
        self._first_counts = _count_first_outcomes(simulated, pairs, next_states)

    def compute_errors(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        pairs, outcomes = self._list_pairs(sample := sample.take(rows)), _list_outcomes(sample)
        return np.column_stack(
            [
                list(map(self._outcomes[index].compute_error, pairs, outcomes[index], strict=True))
                for index in (0, 1)
            ]
        )

    def compare(self, sample: Sample) -> Comparison:
        pairs, outcomes = self._list_pairs(sample), _list_outcomes(sample)
        dynamics, reward, termination = (
            counts.compare(pairs, values, name)
            for counts, values, name in zip(self._outcomes, outcomes, _OUTCOME_NAMES, strict=True)
        )
        if not (self._outcomes[0].is_deterministic or reward.is_mismatch):
            joint = self._rewards_by_transition.compare(
                list(zip(pairs, outcomes[0], strict=True)), outcomes[1], "reward"
            )
            reward = joint if joint.is_mismatch else reward
        if self._replays_dataset and dynamics.score is not None and not self._outcomes[0].is_deterministic:
            score = _score_unseen_outcomes(
                self._continuing_counts, _count_continuing_outcomes(sample, pairs, outcomes[0])
            )
            dynamics = dynamics._replace(score=max(dynamics.score, score))
        if dynamics.score is not None and not dynamics.is_mismatch:
            score = _score_frequencies(self._first_counts, _count_first_outcomes(sample, pairs, outcomes[0]))
            if (logged := _OutcomeCounts(pairs, outcomes[0])).is_deterministic:
                score = max(score, _score_frequencies(self._outcomes[0].counts, logged.counts))
            if score >= 1:
                dynamics = Discrepancy(
                    score, detail="the same observations and actions have their outcomes at other frequencies"
                )
        expected_rewards = np.array([self._mean_rewards.get(pair, np.nan) for pair in pairs])
        rows = np.flatnonzero(np.isfinite(expected_rewards))
        return Comparison(dynamics, reward, termination, rows, expected_rewards[rows])

    def _list_pairs(self, sample: Sample) -> list[Hashable]:
        inputs = np.column_stack([sample.states, sample.encoded_actions, sample.steps * self._uses_steps])
        return [row.tobytes() for row in inputs]


def _list_outcomes(sample: Sample) -> tuple[list, list, list]:
    """Return each row's next observation, reward and termination flag. An unknown one is None."""
    is_known = (sample.next_observation_indices >= 0).tolist()
    return (
        [row.tobytes() if known else None for row, known in zip(sample.next_states, is_known, strict=True)],
        [
            reward if math.isfinite(reward) and (known or ended) else None
            for reward, known, ended in zip(
                sample.rewards.tolist(), is_known, sample.terminated.tolist(), strict=True
            )
        ],
        [
            ended if known or ended else None
            for known, ended in zip(is_known, sample.terminated.tolist(), strict=True)
        ],
    )


def _count_outcomes(pairs: list[Hashable], outcomes: list) -> _Counts:
    counts: _Counts = defaultdict(Counter)
    for (pair, outcome), count in Counter(zip(pairs, outcomes, strict=True)).items():
        if outcome is not None:
            counts[pair][outcome] = count
    return dict(counts)


def _count_first_outcomes(sample: Sample, pairs: list[Hashable], outcomes: list) -> _Counts:
    rows = np.flatnonzero(sample.steps == 0).tolist()
    return _count_outcomes([pairs[row] for row in rows], [outcomes[row] for row in rows])


def _count_continuing_outcomes(sample: Sample, pairs: list[Hashable], outcomes: list) -> _Counts:
    """Omit terminal rows, whose next observation a dataset often lacks."""
    rows = np.flatnonzero(~sample.terminated).tolist()
    return _count_outcomes([pairs[row] for row in rows], [outcomes[row] for row in rows])


def _score_unseen_outcomes(simulated: _Counts, logged: _Counts) -> float:
    """Score the outcomes that only `logged` has, by a Chernoff bound on Fisher's exact tests of them all."""
    log_probabilities, is_unseen = [], []
    for pair in simulated.keys() & logged.keys():
        logged_total, pooled = logged[pair].total(), simulated[pair] + logged[pair]
        for outcome, count in pooled.items():
            if count <= logged_total:  # The probability that all `count` rows are the dataset's by chance.
                log_probabilities.append(
                    _compute_log_permutations(logged_total, count)
                    - _compute_log_permutations(pooled.total(), count)
                )
                is_unseen.append(outcome not in simulated[pair])
    # The limit keeps one or two outcomes, which hidden state may make rare in the simulator, from deciding.
    weights = np.minimum(np.negative(log_probabilities), _MAX_OUTCOME_EVIDENCE)
    log_moments = np.log1p(np.exp(log_probabilities) * np.expm1(weights))
    return max(0.0, float(weights @ is_unseen - log_moments.sum())) / _MIN_LOG_LIKELIHOOD_RATIO


def _compute_log_permutations(total: int, count: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(total - count + 1)


def _score_frequencies(first: _Counts, second: _Counts) -> float:
    """Score the G-test that each pair's outcomes have the same distribution in `first` and in `second`."""
    evidence, degrees = 0.0, 0
    for pair in first.keys() & second.keys():
        pooled = first[pair] + second[pair]
        evidence += (
            _compute_log_likelihood(first[pair])
            + _compute_log_likelihood(second[pair])
            - _compute_log_likelihood(pooled)
        )
        degrees += len(pooled) - 1
    return evidence / (_MIN_LOG_LIKELIHOOD_RATIO + 1.5 * degrees)


def _compute_log_likelihood(counts: Counter[Hashable]) -> float:
    total = counts.total()
    return sum(count * math.log(count / total) for count in counts.values())
