"""The comparison of a dataset with its simulator: what it accepts, repairs, names and costs."""

from collections import Counter

import dynamics_samples as samples
import gymnasium as gym
import numpy as np
import pytest
from data.dataset_samples import assert_transitions_equal
from dynamics_samples import omit_next_observations, record_cartpole, record_log, record_pendulum

from hybridrl import inspect, load_dataset
from hybridrl.data.dynamics.check import check_dynamics
from hybridrl.data.dynamics.tabular import _score_unseen_outcomes
from hybridrl.envs.factory import open_env_factory


def run_check(arrays, env, **arguments):
    with open_env_factory(env) as env_factory:
        return check_dynamics(
            load_dataset(arrays, env_factory), env_factory, **{"routine_steps": 0} | arguments
        )


def replace_observations(arrays, transform):
    return arrays | {name: transform(arrays[name]) for name in ("obs", "next_obs")}


class TestCleanDatasets:
    def test_expert_log_has_no_problem(self):
        arrays = omit_next_observations(record_log(gym.make("CartPole-v1"), 2, samples.balance_pole))
        report = inspect(arrays, "CartPole-v1").to_json()
        assert (report["dynamics"], report["problems"]) == ("consistent", [])

    def test_rounded_values_are_consistent(self):
        arrays = replace_observations(record_cartpole(), lambda values: values.round(2))
        assert run_check(arrays, "CartPole-v1")[1].status == "consistent"

    def test_actions_that_the_simulator_clips_are_not_a_mismatch(self):
        def make_env():
            return gym.make("Pendulum-v1", max_episode_steps=20)

        rng = np.random.default_rng(0)
        arrays = record_log(make_env(), 20, lambda _: rng.choice(np.float32([-5, 5]), 1))
        assert run_check(arrays, make_env, routine_steps=256)[1].problems == []

    def test_stochastic_discrete_task_is_consistent(self):
        arrays = record_log(samples.make_lake(True), 100)
        assert run_check(arrays, "FrozenLake-v1", routine_steps=256)[1].status == "consistent"

    @pytest.mark.slow
    @pytest.mark.parametrize("proportional_gain", [3, 1000])
    def test_partly_observed_stream_has_no_problem(self, proportional_gain):
        report = inspect(samples.record_heater_stream(proportional_gain), samples.make_heater).to_json()
        assert (report["dynamics"], report["problems"]) == ("consistent", [])

    def test_images_leave_the_dynamics_untested(self):
        def make_env():
            space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
            return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: space.low, space)

        arrays = record_log(make_env(), 12)
        assert run_check(arrays, make_env)[1].status == "untested"
        assert "times 10" in run_check(arrays | {"reward": 10 * arrays["reward"]}, make_env)[1].mismatch

    def test_other_start_states_are_reported_and_untested(self):
        report = run_check(
            replace_observations(record_cartpole(), lambda values: values + np.float32([1, 0, 0, 0])),
            "CartPole-v1",
        )[1]
        assert (report.status, report.readings) == ("untested", ())
        assert "obs[0] spans 0.95" in report.start_state_problem


class TestReadings:
    @pytest.mark.parametrize(
        ("env", "record", "corrupt", "kind"),
        [
            (
                "Pendulum-v1",
                record_pendulum,
                lambda log: log | {"action": log["action"] / 2},
                "normalized_actions",
            ),
            (
                "CartPole-v1",
                record_cartpole,
                lambda log: log | {"action": 1 - log["action"]},
                "swapped_actions",
            ),
            ("CartPole-v1", record_cartpole, samples.accumulate_rewards, "cumulative_rewards"),
            (
                "CartPole-v1",
                record_cartpole,
                lambda log: replace_observations(log, lambda values: values[:, [0, 3, 2, 1]]),
                "swapped_observation_entries",
            ),
        ],
    )
    def test_reading_restores_the_clean_dataset(self, env, record, corrupt, kind):
        dataset, report = run_check(corrupt(record()), env)
        assert (report.status, [reading.kind for reading in report.readings]) == ("consistent", [kind])
        assert_transitions_equal(dataset, load_dataset(record(), env))
        np.testing.assert_array_equal(dataset.episode_returns, load_dataset(record(), env).episode_returns)

    def test_observations_after_the_action_lose_only_each_first_row(self):
        arrays = record_cartpole()
        dataset, report = run_check(
            omit_next_observations(arrays | {"obs": arrays["next_obs"]}), "CartPole-v1"
        )
        clean = load_dataset(arrays, "CartPole-v1")
        assert report.problems == [report.readings[0].note] and "after its action" in report.problems[0]
        assert_transitions_equal(dataset, clean.table.take(np.flatnonzero(clean.table.steps > 0)))
        np.testing.assert_array_equal(dataset.episode_returns, clean.episode_returns)

    @pytest.mark.parametrize(
        "corrupt", [lambda log: log | {"action": 1 - log["action"]}, samples.accumulate_rewards]
    )
    def test_reading_excludes_a_small_source_that_is_right(self, corrupt):
        small = record_log(gym.make("CartPole-v1"), 1)
        dataset, report = run_check([corrupt(record_cartpole()), small], "CartPole-v1")
        assert "except for 1 of its sources" in report.problems[0]
        assert_transitions_equal(dataset, load_dataset([record_cartpole(), small], "CartPole-v1"))

    def test_reading_is_only_named_if_it_may_not_be_applied(self):
        arrays = record_pendulum() | {"action": record_pendulum()["action"] / 2}
        dataset, report = run_check(arrays, "Pendulum-v1", may_reread=False)
        assert "normalized to ±1" in report.mismatch and abs(dataset.table.actions).max() <= 1

    def test_reading_that_fits_half_of_the_episodes_is_not_applied(self):
        arrays = record_cartpole()
        report = run_check(arrays | {"action": arrays["action"] ^ arrays["episode"] % 2}, "CartPole-v1")[1]
        assert (report.status, report.readings) == ("inconsistent", ())

    def test_simulator_with_a_dead_time_does_not_shift_the_observations(self):
        class DeadTime(gym.ActionWrapper):
            def reset(self, **arguments):
                self.pending = np.zeros(1, np.float32)
                return super().reset(**arguments)

            def action(self, action):
                action, self.pending = self.pending, action
                return action

        report = run_check(record_pendulum(), lambda: DeadTime(gym.make("Pendulum-v1")))[1]
        assert (report.status, report.readings, report.is_misread) == ("inconsistent", (), False)


class TestCauses:
    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            (lambda log: record_pendulum(gravity=5.0), "other dynamics"),
            (lambda log: log | {"action": log["action"].clip(-2, 2) * -1}, "-1 times their value"),
            (lambda log: log | {"reward": log["reward"].clip(-1, 1)}, "clipped at -1"),
            (lambda log: log | {"reward": 0 * log["reward"]}, "missing"),
        ],
    )
    def test_cause_is_named_and_the_rows_are_kept(self, change, cause):
        report = inspect(change(record_pendulum()), "Pendulum-v1").to_json()
        assert report["dynamics"] == "inconsistent" and report["problems"] == [report["not_comparable_cause"]]
        assert cause in report["problems"][0]

    def test_constant_reward_offset_is_not_read_as_cumulative(self):
        arrays = record_log(samples.make_lake(), 60)
        report = run_check(arrays | {"reward": arrays["reward"] - 1}, samples.make_lake)[1]
        assert report.readings == () and "plus -1" in report.mismatch

    @pytest.mark.parametrize("is_log_slippery", [True, False])
    def test_other_randomness_is_inconsistent(self, is_log_slippery):
        arrays = record_log(samples.make_lake(is_log_slippery), 100)
        report = run_check(arrays, lambda: samples.make_lake(not is_log_slippery), routine_steps=2000)[1]
        assert "other dynamics" in report.mismatch and not report.is_misread

    @pytest.mark.slow
    def test_other_gravity_is_found_without_the_velocity(self):
        def make_env():
            space = gym.spaces.Box(-1, 1, (2,))
            return gym.wrappers.TransformObservation(
                gym.make("Pendulum-v1"), lambda values: values[:2], space
            )

        arrays = record_log(gym.make("Pendulum-v1", g=5.0, max_episode_steps=20), 40)
        arrays = replace_observations(arrays, lambda values: values[:, :2])
        assert "other dynamics" in run_check(arrays, make_env, routine_steps=512)[1].mismatch

    def test_other_termination_rule_is_inconsistent(self):
        assert "terminations differ" in inspect(record_cartpole(threshold=0.1), "CartPole-v1").problems[0]

    def test_observations_in_other_units_are_misread(self):
        report = run_check(
            replace_observations(record_pendulum(), lambda values: 57.3 * values), "Pendulum-v1"
        )[1]
        assert report.is_misread and "other units" in report.mismatch


@pytest.mark.parametrize(("max_steps", "expected_steps"), [(2000, 256), (255, 96), (95, 0)])
def test_steps_are_counted_and_limited(max_steps, expected_steps):
    actions = []

    def make_env():
        env = gym.make("Pendulum-v1")
        return gym.wrappers.TransformAction(env, lambda action: actions.append(action) or action, None)

    report = run_check(record_pendulum(gravity=5.0), make_env, max_steps=max_steps)[1]
    assert report.steps == len(actions) == expected_steps
    assert report.status == ("inconsistent" if expected_steps else "untested")


def test_unseen_outcomes_are_scored_by_their_exact_probability():
    # The 2 unseen rows are both among the dataset's 2 of 5 with probability 1/10, in each of 20 pairs.
    simulated, logged = ({pair: Counter(outcomes) for pair in range(20)} for outcomes in ("aaa", "bb"))
    assert _score_unseen_outcomes(simulated, logged) == pytest.approx(20 * np.log(10 / 1.9) / 12)
    assert _score_unseen_outcomes(simulated, simulated) == 0


def test_clean_dataset_stops_after_the_first_stage():
    assert run_check(record_cartpole(), "CartPole-v1", routine_steps=2000)[1].steps == 96
