import numpy as np
import probes
import pytest

import hybridrl
from hybridrl.runs.evaluation.coverage import compute_leverages


def test_tabular_leverage_is_the_inverse_of_the_dataset_density():
    dataset = np.eye(2)[[0, 0, 0, 1]]
    action_leverages = compute_leverages(np.eye(2), np.zeros(2), dataset, np.zeros(4))
    assert action_leverages == pytest.approx([4 / 3, 4], rel=0.01)
    assert (
        compute_leverages(np.eye(2), np.ones(2), dataset, np.zeros(4)).min() > 1000
    )  # An action that is not in the dataset.


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"horizon": 2}], ids=str)
def test_coverage_distinguishes_a_dataset_that_contains_the_policys_actions(settings):
    def measure_coverage(action):
        dataset = hybridrl.collect(probes.delayed_reward, lambda observation: action, steps=300)
        run = hybridrl.train(probes.delayed_reward, dataset, target_return=0.9, steps=2000, settings=settings)
        return run.summary["coverage"]

    covered, uncovered = measure_coverage(1), measure_coverage(0)
    assert covered == pytest.approx({"ratio": 1, "covered_share": 1}, rel=0.05)
    assert (uncovered["ratio"] > 100, uncovered["covered_share"]) == (True, 0)


@pytest.mark.parametrize(("settings", "expected"), [({"discount": 0.8}, 0.8), ({"horizon": 2}, 1)], ids=str)
@pytest.mark.slow
def test_predicted_and_realised_returns_share_the_learners_discount(settings, expected):
    dataset = hybridrl.collect(probes.delayed_reward, steps=300)
    last_metrics = hybridrl.train(probes.delayed_reward, dataset, steps=600, settings=settings).metrics[-1]
    assert last_metrics["realised_return"] == pytest.approx(expected)
    assert last_metrics["predicted_return"] == pytest.approx(expected, abs=0.03)


def test_phase_times_sum_to_the_total_and_a_policy_records_its_environment(tmp_path):
    arguments = {"is_slippery": False}
    run = hybridrl.train("FrozenLake-v1", env_args=arguments, horizon=7, steps=500, out=tmp_path)
    assert sum(run.summary["seconds_by_phase"].values()) == pytest.approx(run.summary["seconds"], abs=0.5)
    origin = hybridrl.load_policy(tmp_path / "policy.safetensors").origin
    assert (origin["env_id"], origin["env_args"], origin["episode_limit"]) == ("FrozenLake-v1", arguments, 7)
