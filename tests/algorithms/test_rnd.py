import gymnasium as gym
import numpy as np
import probes
import pytest

import hybridrl
from hybridrl.algorithms.rnd import PredictorLoss, RunningReturn
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.rollout import Rollout, compute_discounted_sums
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets.distillation import (
    compute_prediction_errors,
    init_distillation,
    update_input_statistics,
    whiten_observations,
)
from hybridrl.nets.epochs import Epochs, EpochTrainState


def create_distillation(observation_space):
    space = describe_spaces(observation_space, gym.spaces.Discrete(2)).observation
    return space, *init_distillation(np.random.default_rng(0), space, (16,))


def test_the_predictors_loss_matches_its_closed_form():
    space, predictor, reference = create_distillation(gym.spaces.Discrete(3))
    for weights, outputs in [(predictor, [1, 5]), (reference.target, [2, 2])]:
        weights["head"] = {"weight": np.zeros((16, 2)), "bias": np.array(outputs)}
    assert PredictorLoss(space)(predictor, {"": np.arange(3)}, reference) == (1 + 9) / 2


def test_inputs_are_standardized_over_all_iterations_and_clipped():
    space, _, reference = create_distillation(gym.spaces.Box(-np.inf, np.inf, (2,)))
    for rows in ([[8, 3]], [[8, 3], [12, 3], [12, 3]]):
        reference = update_input_statistics(reference, space, {"": np.float32(rows)})
    whitened = whiten_observations(reference.features, space, {"": np.float32([[14, 3], [-90, 3.01]])})[""]
    assert whitened == pytest.approx(np.array([[2, 0], [-5, 5]]), abs=1e-4)


@pytest.mark.slow
def test_what_the_predictor_has_seen_stops_being_novel():
    space, predictor, reference = create_distillation(gym.spaces.Box(0, 255, (7, 7), np.uint8))
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(8, 7, 7), dtype=np.uint8)
    seen = {"": images[:4]}
    reference = update_input_statistics(reference, space, seen)
    fitted = Epochs(200, 4, 4).fit(
        PredictorLoss(space), EpochTrainState.create(predictor), seen, reference, 0.01, rng
    )
    before, after = (
        compute_prediction_errors(variant, reference, space, {"": images})
        for variant in (predictor, fitted.weights)
    )
    assert before[4:].min() < 2 * before[:4].max()
    assert after[4:].min() > 20 * after[:4].max()


def test_the_bonus_is_divided_by_the_standard_deviation_of_its_running_return():
    running = RunningReturn().add_rewards(np.array([4.0, 0]), 0.5).add_rewards(np.array([7.0, 2]), 0.5)
    assert running.normalize(np.array([3.0])) == pytest.approx(3 / np.std([4, 2, 8, 6]))


def test_the_intrinsic_return_runs_on_into_a_later_episode():
    # Two episodes of an earlier iteration end, by termination and by truncation. Two new ones replace them.
    terminated, truncated, steps = (
        np.array([1, 0, 0, 0, 1], bool),
        np.array([0, 1, 0, 0, 0], bool),
        np.array([5, 9, 0, 1, 0]),
    )
    rows = Transitions(None, np.zeros(5), np.array([1.0, 2, 4, 8, 16]), None, terminated, truncated, steps)
    episodic = Rollout(rows, np.array([-1, -1, 3, -1, -1]))

    def returns(rollout):
        errors = rollout.compute_td_errors(np.zeros(5), np.full(5, 64.0), 0.5)
        return compute_discounted_sums(errors, 0.5, rollout.next_row_indices).tolist()

    assert returns(episodic) == [1, 2 + 32, 4 + 20, 8 + 32, 16]
    assert returns(episodic.join_episodes()) == [1 + 12, 2 + 24, 4 + 20, 8 + 32, 16 + 32]


def make_sparse_chain(length=20):
    """Only the last state is rewarded, and a wrong action terminates. Random success is 1 in 2²⁰."""
    onward = [(0, index + 1) for index in range(length - 1)] + [(1, None)]
    sides = np.random.default_rng(0).choice([1, -1], length)
    return probes.Scripted([[move, (0, None)][::side] for move, side in zip(onward, sides, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "best"),
    [({"algo": "rnd"}, 1), ({"algo": "ppo"}, 0), ({"algo": "rnd", "intrinsic_weight": 0}, 0)],
)
def test_only_the_bonus_solves_a_sparse_task(settings, best):
    settings = settings | {"round_steps": 256, "batch_size": 64, "test_episodes": 10, "check_episodes": 10}
    run = hybridrl.train(make_sparse_chain, steps=20_000, target_return=0.5, settings=settings)
    assert run.summary["return_mean"] == best


@pytest.mark.slow
def test_it_learns_from_images_that_are_split_into_patches():
    settings = {"round_steps": 64, "batch_size": 32, "hidden": [8], "check_episodes": 20, "test_episodes": 20}
    run = hybridrl.train(probes.large_cue, algo="rnd", steps=1024, target_return=0.75, settings=settings)
    assert run.summary["return_mean"] == 1
    assert run.summary["learner"]["intrinsic_reward"] > 0
