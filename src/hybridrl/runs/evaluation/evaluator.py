"""The evaluator: it ranks the policies of a run, tests likely winners against the target, and selects one.

A short preliminary evaluation ranks each policy. One that is likely to meet the target gets a sequential
test on new episodes, which goes on while that stays likely. The episodes that confirm a target are also the
reported result. Otherwise the best few policies are compared again, and the winner gets a final evaluation.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy, StorablePolicy
from hybridrl.core.transitions import Transitions
from hybridrl.envs.runners.base import BaseEnvRunner
from hybridrl.envs.runners.episode_tracker import EpisodeResults
from hybridrl.runs.evaluation.budget import EvaluationBudget, EvaluationConfig
from hybridrl.runs.evaluation.confidence import compute_log_wealth, compute_stake, count_required_episodes
from hybridrl.runs.evaluation.coverage import SAMPLE_ROWS
from hybridrl.runs.evaluation.rollouts import Observer, TransitionSample, run_episodes, seed_episodes
from hybridrl.runs.evaluation.sample_sizes import DEFAULT_EPISODES, MIN_EPISODES, SampleSizes
from hybridrl.runs.evaluation.summaries import Ranges, extend_ranges, get_bounds, summarize_episodes

DEFAULT_INTERVAL = 250  # Online steps between evaluations.
_PRELIMINARY_EPISODES = 3
_FINALIST_COUNT = 3
_OPTIMISM = 0.5  # The standard errors added to a mean when its test's length is predicted.
_SAMPLE_BYTES = 2**22


@dataclass(frozen=True)
class EvaluatedPolicy:
    policy: StorablePolicy
    online_steps: int
    preliminary: EpisodeResults
    test: EpisodeResults = field(default_factory=EpisodeResults)
    test_number: int = 0  # The position of its sequential test in the run, or 0 if it has had none.
    test_seed: int = 0
    episodes_cut: int = 0  # Of `test`.
    transitions: Transitions | None = None  # A sample of those of `test`.

    @property
    def episodes(self) -> EpisodeResults:
        return self.preliminary + self.test


@dataclass(frozen=True)
class EvaluatorState:
    latest: EvaluatedPolicy | None = None
    finalists: tuple[EvaluatedPolicy, ...] = ()  # The best first.
    is_confirmed: bool = False
    test_count: int = 0
    capital: float = 1.0  # What the tests so far have left to stake.
    ranges: Ranges = field(default_factory=dict)  # Of every episode: offline, training and evaluation.
    episode_length: float = 1.0  # The mean of the latest evaluation episodes.
    max_episode_length: int = 1  # Of any evaluation episode, interrupted ones included.


class PolicyEvaluator:
    """Evaluates the policies of one run.

    Args:
        runner: The runner for evaluation episodes.
        rng: The source of their seeds.
        targets: The mean to confirm for `"return"`, `"success"`, both or neither.
        config: The settings of evaluation.
        baseline: A policy to run on the seeds of the result's episodes.
    """

    def __init__(
        self,
        runner: BaseEnvRunner,
        rng: np.random.Generator,
        targets: Mapping[str, float],
        config: EvaluationConfig,
        baseline: Policy | None = None,
    ):
        self.state = EvaluatorState()
        self._runner, self._rng, self._targets, self._config = runner, rng, targets, config
        self._baseline = baseline

    @property
    def best(self) -> EvaluatedPolicy | None:
        return self.state.finalists[0] if self.state.finalists else self.state.latest

    def observe_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Widen the assumed ranges to include the episode values in `metrics`."""
        self.state = replace(self.state, ranges=extend_ranges(self.state.ranges, metrics))

    def reopen(self) -> None:
        """Discard the confirmation and the tests, for a finished run that is extended."""
        finalists = tuple(
            EvaluatedPolicy(finalist.policy, finalist.online_steps, finalist.episodes)
            for finalist in self.state.finalists
            if finalist.episodes
        )
        self.state = replace(self.state, finalists=finalists, is_confirmed=False)

    def is_due(self, budget: EvaluationBudget) -> bool:
        """Return whether to evaluate now. By default, preliminary evaluation costs no more than training."""
        if self.state.latest is None:
            return True
        cost, previous = _PRELIMINARY_EPISODES * self.state.episode_length, self.state.latest.online_steps
        interval = max(self._config.check_every or max(DEFAULT_INTERVAL, cost), previous / 10)
        return cost <= budget.preliminary_allowance and not 0 < budget.online_steps - previous < interval

    def evaluate(
        self, policy: StorablePolicy, budget: EvaluationBudget, observe: Observer | None = None
    ) -> EvaluatedPolicy:
        """Rank `policy`, and test it if it is likely to meet the targets. `observe` sees the ranking."""
        state, hard_limit = self.state, self._runner.steps_taken + budget.remaining
        max_count = self._config.check_episodes or DEFAULT_EPISODES
        seed, step_limit = self._draw_seed(), hard_limit - budget.reserve
        episodes = self._run(policy, min(_PRELIMINARY_EPISODES, max_count), seed, step_limit, observe=observe)
        if episodes and state.latest:  # Up to a quarter of the online steps since the previous evaluation.
            step_count = min(
                (budget.online_steps - state.latest.online_steps) / 4, budget.preliminary_allowance
            )
            count = int(min(step_count / self.state.episode_length, max_count)) - len(episodes)
            episodes += self._run(policy, count, seed, step_limit, len(episodes))
        candidate = EvaluatedPolicy(policy, budget.online_steps, episodes)
        if self._targets and episodes:
            candidate = self._test(candidate, budget, hard_limit - budget.reserve / 2)
        finalists = (candidate, *state.finalists) if episodes else state.finalists
        if not self.state.is_confirmed:
            finalists = tuple(sorted(finalists, key=lambda finalist: self._compute_rank(finalist.episodes)))
        self.state = replace(self.state, latest=candidate, finalists=finalists[:_FINALIST_COUNT])
        return candidate

    def finish(self, budget: EvaluationBudget) -> dict[str, Any]:
        """Select the best policy, run what episodes its result still needs, and return that result."""
        hard_limit, is_confirmed = self._runner.steps_taken + budget.remaining, self.state.is_confirmed
        if not is_confirmed:
            winner, *others = self._rank_finalists(budget, hard_limit - budget.reserve)
            if winner.episodes.step_count:
                self._update_episode_length(winner.episodes)
            count = self._get_sizes(budget).final
            final = self._run_batches(winner, hard_limit, lambda episodes: count - len(episodes))
            winner = final if len(final.test) >= min(count, len(winner.test)) else winner
            self.state = replace(self.state, finalists=(winner, *others)[:_FINALIST_COUNT])
        winner, baseline = self.state.finalists[0], None
        state = self.state  # The baseline's episodes say nothing about the policy's failures.
        if self._baseline is not None:
            baseline = self._run(self._baseline, len(winner.test), winner.test_seed, hard_limit)
            self.state = state
        confirmed = self._targets if is_confirmed else {}
        return {
            "test_steps": winner.test.step_count,
            "policy_online_steps": winner.online_steps,
            "reached_target": is_confirmed,
            **summarize_episodes(winner.test, state.ranges, winner.test_number, baseline, confirmed),
            "episodes_cut": winner.episodes_cut,
        }

    def _test(
        self, candidate: EvaluatedPolicy, budget: EvaluationBudget, step_limit: float
    ) -> EvaluatedPolicy:
        """Run the sequential test of `candidate` for as long as it is likely to confirm the targets."""
        stake, episodes = compute_stake(self.state.capital), candidate.preliminary
        affordable = self._get_sizes(budget).count_affordable(
            self._count_ideal(stake), step_limit - self._runner.steps_taken
        )
        # One episode near the floor loses most of a stake, so look for those first if the run has had any.
        while (required := self._count_required(episodes, stake, _OPTIMISM)) <= affordable:
            count = (
                min(int(required / 6) - len(episodes), len(episodes)) if self._has_erratic_finalist() else 0
            )
            if not (more := self._run(candidate.policy, count, self._draw_seed(), step_limit)):
                break
            episodes += more
        candidate = replace(candidate, preliminary=episodes)
        if required > affordable:
            return candidate

        max_count = self._get_sizes(budget).max_test

        def count_next_batch(test: EpisodeResults) -> int:
            if test and self._count_required(test, stake) <= len(test):
                return int(
                    min(self._get_sizes(budget).min_result, self._config.test_episodes or max_count)
                ) - len(test)
            missing = max(
                self._count_required(episodes + test, stake, _OPTIMISM) - len(test), 1 + len(test) / 20
            )
            room = max_count - len(test)
            return 0 if missing > affordable else int(min(missing, len(episodes + test), room))

        candidate = self._run_batches(candidate, step_limit, count_next_batch)
        if not (test := candidate.test):
            return candidate
        wealth = math.exp(min(0, *(compute_log_wealth(*bet) for bet in self._list_bets(test))))
        self.state = replace(
            self.state,
            is_confirmed=self._count_required(test, stake) <= len(test) > 1,
            test_count=self.state.test_count + 1,
            capital=self.state.capital - stake * (1 - wealth),
        )
        return replace(candidate, test_number=self.state.test_count)

    def _run_batches(
        self, candidate: EvaluatedPolicy, step_limit: float, count_next_batch: Callable[[EpisodeResults], int]
    ) -> EvaluatedPolicy:
        """Return `candidate` with new episodes as its `test`."""
        runner, policy, seed, episodes = self._runner, candidate.policy, self._draw_seed(), EpisodeResults()
        if self._baseline is not None:  # Leave the baseline as many steps as the policy takes.
            step_limit = (runner.steps_taken + step_limit) / 2
        sample = TransitionSample(min(SAMPLE_ROWS, _SAMPLE_BYTES // policy.spaces.observation.nbytes + 128))
        runner.episodes_cut = 0
        while batch := self._run(
            policy, count_next_batch(episodes), seed, step_limit, len(episodes), sample.add
        ):
            episodes += batch
        return replace(
            candidate,
            test=episodes,
            test_number=0,
            test_seed=seed,
            episodes_cut=runner.episodes_cut,
            transitions=sample.get_transitions(),
        )

    def _list_bets(self, episodes: EpisodeResults) -> list[tuple[np.ndarray, float, float]]:
        """Return the episodes' values, their floor and the target, for each metric that has a target."""
        metrics, ranges = episodes.get_metrics(), self.state.ranges
        if "success" in self._targets and "success" not in metrics:
            raise InputError(
                f'target_success_rate={self._targets["success"]} needs info["is_success"] or '
                'info["success"], '
                f"but {len(episodes)} episodes reported neither. Report False for an episode that fails."
            )
        return [
            (metrics[name], get_bounds(ranges, name)[0], target) for name, target in self._targets.items()
        ]

    def _count_required(self, episodes: EpisodeResults, stake: float, shift: float = 0) -> float:
        """Return the episodes that would confirm every target, with means `shift` standard errors higher."""
        return max(
            count_required_episodes(
                values + shift * values.std() / math.sqrt(len(values)), floor, target, stake
            )
            for values, floor, target in self._list_bets(episodes)
        )

    def _has_erratic_finalist(self) -> bool:
        bets = [
            bet
            for finalist in self.state.finalists
            if finalist.episodes
            for bet in self._list_bets(finalist.episodes)
        ]
        return any(
            values.max() >= target and values.min() < (floor + target) / 2 for values, floor, target in bets
        )

    def _count_ideal(self, stake: float) -> float:
        """Return the episodes that a policy would need if each were the best that the run has seen."""
        return max(
            count_required_episodes(np.array([high]), low, target, stake)
            for name, target in self._targets.items()
            for low, high in [get_bounds(self.state.ranges, name)]
        )

    def _get_sizes(self, budget: EvaluationBudget) -> SampleSizes:
        return SampleSizes(self._config, budget, self.state.episode_length, self._baseline is not None)

    def _rank_finalists(self, budget: EvaluationBudget, step_limit: float) -> list[EvaluatedPolicy]:
        """A preliminary winner is often lucky, so the finalists and the last policy run on new seeds."""
        state = self.state
        assert state.latest is not None
        finalists = list(state.finalists)
        finalists += [] if any(finalist is state.latest for finalist in finalists) else [state.latest]
        step_count = min(step_limit - self._runner.steps_taken, budget.final_allowance / 2)
        count = int(min(self._get_sizes(budget).final, step_count / state.episode_length) / len(finalists))
        if len(finalists) > 1 and count >= _PRELIMINARY_EPISODES:
            seed, count = self._draw_seed(), min(count, self._config.check_episodes or count)
            results = [self._run(finalist.policy, count, seed, step_limit) for finalist in finalists]
            if all(results):
                ranks = [self._compute_rank(episodes) for episodes in results]
                finalists = [finalists[index] for index in sorted(range(len(ranks)), key=ranks.__getitem__)]
        return finalists

    def _compute_rank(self, episodes: EpisodeResults) -> tuple[float, ...]:
        """Lower is better. One more episode at the floor penalizes short evaluations most."""
        metrics = episodes.get_metrics()
        names = ("success", "return") if "success" in self._targets and "success" in metrics else ("return",)
        return tuple(
            -np.append(metrics[name], get_bounds(self.state.ranges, name)[0]).mean() for name in names
        )

    def _update_episode_length(self, episodes: EpisodeResults) -> None:
        self.state = replace(self.state, episode_length=episodes.step_count / len(episodes))

    def _draw_seed(self) -> int:
        return int(self._rng.integers(2**63))

    def _run(
        self,
        policy: Policy,
        count: int,
        seed: int,
        step_limit: float,
        first_index: int = 0,
        observe: Observer | None = None,
    ) -> EpisodeResults:
        """Run up to `count` episodes, in batches that are certain to fit `step_limit` or else likely to."""
        runner, episodes = self._runner, EpisodeResults()
        while len(episodes) < count and (available := step_limit - runner.steps_taken) >= 1:
            index, start_step = first_index + len(episodes), runner.steps_taken
            if index < MIN_EPISODES and available < self.state.max_episode_length:
                break  # Discarding an episode for its length would bias so small a sample.
            likely = min(index, available / max(2 * self.state.episode_length, self.state.max_episode_length))
            batch_size = int(min(count - len(episodes), max(available / runner.episode_limit, likely, 1)))
            seed_episodes(runner, seed, index)
            batch = run_episodes(policy, runner, batch_size, self._rng, step_limit, observe)
            length = (
                int(batch.lengths.max()) if batch else (runner.steps_taken - start_step) // batch_size + 1
            )
            self.state = replace(self.state, max_episode_length=max(length, self.state.max_episode_length))
            if not batch:
                break
            episodes += batch
            self.observe_metrics(batch.get_metrics())
            self._update_episode_length(episodes)
        return episodes
