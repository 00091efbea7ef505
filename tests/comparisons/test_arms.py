import pytest

import hybridrl
from hybridrl.acting.policies import UniformPolicy
from hybridrl.cli.compare import _parse_values
from hybridrl.comparisons.arms import plan_arms
from hybridrl.envs.factory import open_env_factory


@pytest.fixture
def plan_named_arms(arguments):
    def plan_named_arms(algos, settings=None, vary=None, has_expert=False):
        with open_env_factory(arguments["env"]) as env_factory:
            datasets = {"": hybridrl.load_dataset("log.npz", env_factory)}
            expert = UniformPolicy(env_factory.spaces.action) if has_expert else None
            arms = plan_arms(algos, settings or {}, vary or {}, env_factory, datasets, None, expert)
        return {arm.name: arm for arm in arms}

    return plan_named_arms


def test_a_key_goes_to_the_algorithms_that_have_it(plan_named_arms):
    arms = plan_named_arms(["hyq", "deep-hyq"], {"oracle": "linear"}, {"n_step": [1, 5]})
    assert list(arms) == ["hyq", "deep-hyq n_step=1", "deep-hyq n_step=5"]
    assert [arm.resolved.get("n_step") for arm in arms.values()] == [None, 1, 5]
    assert [arm.resolved.get("oracle") for arm in arms.values()] == ["linear", None, None]


@pytest.mark.parametrize("algo_settings", [{"deep-hyq.n_step": 7}, {"deep_hyq": {"n_step": 7}}])
def test_a_key_for_one_algorithm_wins(plan_named_arms, algo_settings):
    arms = plan_named_arms(["deep-hyq", "dqn"], algo_settings, {"n_step": [1, 5]})
    steps = {name: arm.resolved["n_step"] for name, arm in arms.items()}
    assert steps == {"deep-hyq": 7, "dqn n_step=1": 1, "dqn n_step=5": 5}


def test_offline_share_does_not_apply_to_single_source_algorithms(plan_named_arms):
    arms = plan_named_arms(["deep-hyq", "dqn", "bc"], {"offline_share": 0.25, "steps": 100}).values()
    result = [(arm.resolved["offline_share"], arm.resolved["steps"], arm.dataset_name) for arm in arms]
    assert result == [(0.25, 100, ""), (0, 100, None), (1, 0, "")]
    with pytest.raises(hybridrl.InputError, match="one source"):
        plan_named_arms(["dqn"], {"offline_share": 0.25})


def test_the_expert_goes_only_to_the_algorithms_that_need_it(plan_named_arms):
    assert [arm.needs_expert for arm in plan_named_arms(["bc", "dagger"], has_expert=True).values()] == [
        False,
        True,
    ]
    with pytest.raises(hybridrl.InputError, match="dagger needs an"):
        plan_named_arms(["bc", "dagger"])


def test_values_to_vary_are_split_outside_lists():
    assert _parse_values("[64,64],[8]") == [[64, 64], [8]]
    assert _parse_values("tabular, none,1e-3") == ["tabular", None, 0.001]
