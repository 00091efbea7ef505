"""`bc` and `dagger`: their losses, their data, and where one beats the other."""

import itertools
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import probes
import pytest
from algorithms.road import Road, driver

import hybridrl
from hybridrl.acting.policies import UniformPolicy
from hybridrl.algorithms.bc import BcConfig, Cloning, compute_cross_entropies, select_best_episodes
from hybridrl.algorithms.dagger import DaggerConfig, LabelingCollector
from hybridrl.algorithms.minibatch import Minibatch, Normalizers
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.envs.factory import open_env_factory
from hybridrl.nets.features import Features

QUICK = {"check_episodes": 4, "test_episodes": 20, "offline_updates": 32}


def test_cross_entropy_is_over_the_allowed_actions():
    logits, choices = np.log(np.float32([[1, 2, 5]] * 4)), np.array([1, 1, 1, 1])
    assert compute_cross_entropies(logits, choices, None) == pytest.approx([np.log(4)] * 4)
    masks = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 0], [1, 0, 0]], bool)  # The last forbids its own action.
    assert compute_cross_entropies(logits, choices, masks) == pytest.approx(
        np.log([1.5, 4, 1, 1.5]), abs=1e-6
    )


@pytest.mark.slow
def test_the_continuous_loss_is_the_squared_distance_in_scaled_actions():
    spaces = hybridrl.collect(lambda: probes.ContinuousActionWrapper(probes.delayed_reward()), steps=4).spaces
    rule = Cloning(spaces, BcConfig(hidden=(4,)))
    head = {"weight": np.zeros((4, 1), np.float32), "bias": np.arctanh(np.float32([0.5]))}
    weights = rule.init(np.random.default_rng(0)) | {"head": head}
    actions = np.float32([[[100]], [[25]]])  # 1 and -0.5, once scaled.
    batch = Minibatch(NStepBatch({"": np.array([[0], [1]])}, None, actions, *[None] * 3), *[None] * 4)
    total, losses = rule.loss(weights, weights, batch, Normalizers(Features({}, {}), None))
    assert [total, *losses] == pytest.approx([0.625, 0.25, 1])


@pytest.mark.slow
def test_the_best_fraction_drops_poor_episodes():
    dataset = hybridrl.collect(probes.delayed_reward, steps=400)  # Half take the 0.5, and a quarter earn 1.
    poor = hybridrl.collect(probes.delayed_reward, lambda state: 0, steps=100)
    complete, best = (
        hybridrl.train(
            probes.delayed_reward, [dataset, poor], algo="bc", settings=QUICK | {"best_share": share}
        )
        for share in (1, 0.1)
    )
    assert (complete.summary["return_mean"], best.summary["return_mean"]) == (0.5, 1)


def test_an_episode_that_was_truncated_does_not_rank_by_its_few_costs():
    dataset = {
        "episode_ids": np.array([0, 0, 1, 1, 1, 2]),
        "rewards": -np.ones(6),
        "actions": np.arange(6) % 2,
    }
    dataset |= {"observations": np.arange(6), "next_observations": np.arange(6) + 1}
    dataset |= {"terminations": np.array([0, 1, 0, 0, 1, 0], bool), "truncations": np.arange(6) == 5}
    assert select_best_episodes(hybridrl.load_dataset(dataset).table, 0.3).episode_ids.tolist() == [0, 0]


@pytest.mark.slow
def test_dagger_beats_bc_where_errors_compound():
    settings = {"check_episodes": 4, "test_episodes": 30, "offline_updates": 256}
    cloned = hybridrl.train(Road, hybridrl.collect(Road, driver, steps=1000), algo="bc", settings=settings)
    dagger = hybridrl.train(Road, algo="dagger", expert=driver, steps=1000, settings=settings)
    assert dagger.metrics[-1]["expert_queries"] == 1000
    assert cloned.summary["return_mean"] < 0.85 * dagger.summary["return_mean"]
    assert dagger.summary["return_mean"] > 190


@pytest.mark.slow
@pytest.mark.parametrize("expert_share", [0, 0.5])
def test_every_query_is_counted(expert_share):
    expert, settings = Mock(wraps=driver), QUICK | {"expert_share": expert_share}
    run = hybridrl.train(Road, algo="dagger", expert=lambda seen: expert(seen), steps=101, settings=settings)
    assert expert.call_count == run.metrics[-1]["expert_queries"] == run.summary["online_steps"] == 100


def test_a_stateful_expert_keeps_its_state_while_the_learner_acts():
    class StepCounter:
        def create_state(self, row_count):
            return {"steps": np.zeros(row_count, int)}

        def choose_with_state(self, policy_input, state, rng):
            return state["steps"] % 2, {"steps": state["steps"] + 1}

    env_factory, rng = open_env_factory(probes.delayed_reward), np.random.default_rng(0)
    collector = LabelingCollector(2, 10, StepCounter(), DaggerConfig())
    runner, policy = env_factory.create_runner(2, rng), UniformPolicy(env_factory.spaces.action)
    labeled = Transitions.concatenate(
        [step for _ in range(5) for step in collector.collect(runner, policy, rng, 10)]
    )
    assert labeled.steps.any()
    assert labeled.actions.tolist() == labeled.steps.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("expert_share", [0, 0.3, 1])
def test_the_expert_acts_in_its_fraction_of_the_steps(expert_share):
    taken = []

    def env():
        return gym.wrappers.TransformAction(probes.cue("discrete"), lambda a: taken.append(a) or a, None)

    # The dataset has action 0, and the expert's label 1 has too little weight to change the policy.
    dataset = hybridrl.collect(lambda: probes.cue("discrete"), lambda observation: 0, steps=50)
    settings = QUICK | {"expert_share": expert_share, "expert_half_life": 10**9, "offline_share": 0.9}
    hybridrl.train(env, dataset, algo="dagger", expert=lambda observation: 1, steps=400, settings=settings)
    assert sum(taken) / 400 == pytest.approx(expert_share, abs=0.08)


VALUE_SETTINGS = ["discount", "n_step", "reward_power", "priority_exponent", "priority_bonus", "pooled"]


@pytest.mark.parametrize(
    ("algo", "name"),
    [
        *itertools.product(["bc", "dagger"], VALUE_SETTINGS),
        ("bc", "environments"),
        ("bc", "updates_per_step"),
    ],
)
def test_a_setting_that_would_do_nothing_is_rejected(algo, name):
    with pytest.raises(hybridrl.InputError, match=f"Unknown setting '{name}'"):
        hybridrl.train(Road, algo=algo, expert=driver if algo == "dagger" else None, settings={name: 1})
