from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest

from hybridrl.envs.factory import open_env_factory
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.runs.evaluation.budget import EvaluationBudget, EvaluationConfig
from hybridrl.runs.evaluation.confidence import compute_log_wealth
from hybridrl.runs.evaluation.evaluator import PolicyEvaluator
from hybridrl.runs.evaluation.rollouts import run_episodes, seed_episodes


class BernoulliEnv(gym.Env):
    """Action a pays 1 with a probability of a percent. A failure takes `failure_steps` steps."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(101)

    def __init__(self, failure_steps=1):
        self.failure_steps = failure_steps

    def reset(self, *, seed=None, options=None):
        self.threshold, self.step_count = seed * 2654435761 % 2**32 / 2**32 * 100, 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        is_success = self.threshold < action
        return 0, float(is_success), is_success or self.step_count == self.failure_steps, False, {}


@dataclass
class ConstantPolicy:
    percent: int
    spaces = describe_spaces(BernoulliEnv.observation_space, BernoulliEnv.action_space)

    def choose(self, policy_input, rng):
        return np.full(len(policy_input.steps), self.percent)


BUDGET = EvaluationBudget(online_steps=0, planned_steps=1000)


def create_evaluator(target, seed=0, baseline=None, **settings):
    rng = np.random.default_rng(seed)
    runner = open_env_factory(BernoulliEnv).create_runner(50, rng)
    config = EvaluationConfig(**{"test_episodes": 20} | settings)
    return PolicyEvaluator(
        runner, rng, {} if target is None else {"return": target}, config, baseline
    ), runner


def is_confirmed(percent, target, seed, evaluation_count=1):
    evaluator, _ = create_evaluator(target, seed)
    for _ in range(evaluation_count):
        if not evaluator.state.is_confirmed:
            evaluator.evaluate(ConstantPolicy(percent), BUDGET)
    return evaluator.state.is_confirmed


def test_short_episodes_are_not_favoured():
    rng = np.random.default_rng(0)
    runner = open_env_factory(BernoulliEnv, {"failure_steps": 20}).create_runner(100, rng)
    episodes = run_episodes(ConstantPolicy(50), runner, 300, rng)
    assert (len(episodes), episodes.mean_return) == (300, pytest.approx(0.5, abs=0.1))
    assert not run_episodes(ConstantPolicy(50), runner, 100, rng, step_limit=runner.steps_taken + 500)


def test_an_episodes_seed_depends_only_on_its_position():
    rng, env_factory = np.random.default_rng(0), open_env_factory(BernoulliEnv, {"failure_steps": 3})
    returns = []
    for env_count, batch_sizes in [(1, [40]), (7, [40]), (25, [3, 30, 7])]:
        runner, returns = env_factory.create_runner(env_count, rng), [*returns, []]
        for size in batch_sizes:
            seed_episodes(runner, 5, len(returns[-1]))
            returns[-1] += run_episodes(ConstantPolicy(50), runner, size, rng).returns.tolist()
    assert returns[0] == returns[1] == returns[2]


@pytest.mark.slow
def test_many_evaluations_rarely_confirm_a_target_just_above_the_mean():
    assert sum(is_confirmed(90, 0.91, seed, evaluation_count=10) for seed in range(60)) <= 3


def test_a_good_policy_is_confirmed():
    assert sum(is_confirmed(95, 0.7, seed, evaluation_count=2) for seed in range(20)) >= 19


def test_a_target_at_the_highest_return_is_not_tested():
    evaluator, runner = create_evaluator(1)
    evaluator.evaluate(ConstantPolicy(100), BUDGET)
    assert (evaluator.state.test_count, runner.steps_taken) == (0, 3)


def test_the_confirming_episodes_are_the_result():
    evaluator, runner = create_evaluator(0.95)
    evaluator.evaluate(ConstantPolicy(100), BUDGET)
    result = evaluator.finish(BUDGET)
    assert (result["reached_target"], result["episodes"], runner.steps_taken) == (True, 68, 71)
    assert result["return_ci"] == [0.95, 1]
    assert result["undetected_failure_rate"] == pytest.approx(1 - 0.05 ** (1 / 68))


def test_a_lower_floor_from_other_episodes_needs_more_evidence():
    evaluator, _ = create_evaluator(0.9)
    evaluator.observe_metrics({"return": [-4.0, 1.0]})
    evaluator.evaluate(ConstantPolicy(100), BUDGET)
    result = evaluator.finish(BUDGET)
    assert (result["reached_target"], result["return_floor"]) == (True, -4)
    assert result["episodes"] > np.log(20) / np.log(5 / 4.9)


def test_an_abandoned_test_loses_only_what_its_bets_lost():
    evaluator, _ = create_evaluator(0.95)
    while not evaluator.state.test_count:
        candidate = evaluator.evaluate(ConstantPolicy(80), BUDGET)
    wealth = np.exp(compute_log_wealth(candidate.test.returns, 0, 0.95))
    assert evaluator.state.capital == pytest.approx(1 - 0.875 * (1 - min(wealth, 1)))


def test_hopeless_policies_cost_few_episodes():
    step_counts = []
    for seed in range(20):
        evaluator, runner = create_evaluator(0.95, seed)
        evaluator.evaluate(ConstantPolicy(70), BUDGET)
        step_counts.append(runner.steps_taken)
    assert np.mean(step_counts) < 20


def test_the_best_policy_is_kept_rather_than_the_last():
    evaluator, _ = create_evaluator(None, test_episodes=100)
    for index, percent in enumerate([10, 40, 100, 50, 20, 30, 0]):
        evaluator.evaluate(ConstantPolicy(percent), EvaluationBudget(100 * index, 1000))
    assert evaluator.finish(BUDGET)["policy_online_steps"] == 200


def test_the_final_evaluation_is_free_of_selection_bias():
    means = []
    for seed in range(15):
        evaluator, _ = create_evaluator(None, seed, test_episodes=100)
        for _ in range(20):
            evaluator.evaluate(ConstantPolicy(50), BUDGET)
        assert evaluator.best.preliminary.mean_return > 0.6
        means.append(evaluator.finish(BUDGET)["return_mean"])
    assert np.mean(means) == pytest.approx(0.5, abs=0.04)


def test_the_baseline_runs_on_the_same_seeds():
    """Unpaired, 400 episodes could not tell 50% from 45%."""
    evaluator, _ = create_evaluator(None, baseline=ConstantPolicy(45), test_episodes=400)
    evaluator.evaluate(ConstantPolicy(50), BUDGET)
    result = evaluator.finish(BUDGET)
    assert result["difference_mean"] == pytest.approx(result["return_mean"] - result["baseline_return_mean"])
    assert 0 < result["difference_ci"][0] < result["difference_ci"][1] < result["difference_ci"][0] + 0.06
