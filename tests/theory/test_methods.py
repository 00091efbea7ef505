"""Each algorithm where its assumptions hold, and where they fail."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import hybridrl
from hybridrl import InputError, RunError, theory
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.pevi import Pevi
from hybridrl.algorithms.sysid import SysId
from hybridrl.data.dataset import Dataset
from hybridrl.nets.features import Features
from hybridrl.oracles.oracle import OracleConfig, Regression
from hybridrl.oracles.pessimistic import Pessimistic
from hybridrl.theory import MDP, Finite, Linear, driver
from hybridrl.theory.environment import enumerate_policy_inputs
from hybridrl.theory.regression import create_oracle

SEEDS = pytest.mark.parametrize("seed", range(3))
COMBINATION = [1, 0, 2, 1]
TABLES = np.concatenate([np.zeros((1, 2, 3)), np.eye(6).reshape(6, 2, 3)[:3]])  # Zero, or 1 for one action.


def create_lock(decoy_reward=0.2):
    """A = 3 and H = 4. The combination gives reward 1, and action 0 at the start `decoy_reward`."""
    plain = theory.lock_mdp(COMBINATION, actions=3)
    rewards = plain.rewards.copy()
    rewards[0, 0, 0] = decoy_reward
    return MDP(plain.transitions, rewards, plain.start)


def sample_dataset(mdp, policy, tuples, seed=0):
    return theory.sample_log(mdp, mdp.occupancy(policy), tuples, seed)


def compute_suboptimality(mdp, trace):
    return mdp.optimal_value() - mdp.value(trace.policy)


def create_near_optimal_policy(mdp):
    return theory.epsilon_greedy(mdp.optimal_policy(), 0.3)


LOCK = create_lock()
DECOY_DATASET = sample_dataset(LOCK, [0, 0], 50)  # It covers one policy, whose value is 0.2.


@SEEDS
def test_hyq_finds_a_covered_optimum_with_a_table_or_with_features(seed):
    mdp, linear = theory.linear_mdp(6, 3, 4, dimension=3, seed=seed)
    dataset = sample_dataset(mdp, create_near_optimal_policy(mdp), 2000, seed)
    assert mdp.optimal_value() - mdp.value(mdp.uniform_policy()) > 0.1
    for function_class in (theory.Tabular(), linear):
        trace = theory.hyq(mdp, dataset, 5, episodes=100, function_class=function_class, seed=seed)
        assert compute_suboptimality(mdp, trace) < 0.005
    assert (trace.steps.tolist(), trace.calls) == ([0, 400, 800, 1200, 1600, 2000], 6 * 4)


@pytest.mark.parametrize(
    "learn", [lambda *arguments, **options: theory.hyq(*arguments, 0, **options), theory.pevi]
)
def test_linear_features_extrapolate_above_the_datasets_values(learn):
    """The dataset has only the two worse states and actions, and the features determine the third."""
    phi = np.array([[np.outer([1, s], [1, a]).ravel() for a in range(3)] for s in range(3)])
    rewards = np.zeros((2, 3, 3))
    rewards[1] = np.outer([1, 2, 3], [1, 2, 3])
    transitions = np.array([[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]])  # Linear in a, so this is a linear MDP.
    mdp, nu = MDP([transitions] * 3, rewards, [1, 0, 0]), np.outer([1, 1, 0], [1, 1, 0]) / 4
    assert theory.transfer_coefficient(mdp, mdp.optimal_policy(), nu, Linear(phi)) < np.inf
    trace = learn(mdp, theory.sample_log(mdp, nu, 20_000), function_class=Linear(phi))
    assert compute_suboptimality(mdp, trace) == 0
    assert trace.functions[0] == pytest.approx(mdp.optimal_q(), rel=0.1)


def test_a_linear_fit_stays_in_its_class_when_rewards_are_negative():
    phi = np.array([[[-1], [1], [2]]])  # No constant is in their span.
    bandit, linear = MDP(np.ones((1, 3, 1)), phi[..., 0], [1], horizon=1), Linear(phi)
    for trace in (
        theory.hyq(bandit, sample_dataset(bandit, [0], 10), 0, function_class=linear),
        theory.generative_fqi(bandit, 5, function_class=linear),
        theory.psdp(bandit, [1], episodes=20, function_class=linear),
    ):
        assert trace.functions[-1] == pytest.approx(bandit.rewards, abs=1e-4)


@pytest.mark.parametrize("learn", [theory.hyq, theory.system_identification])
def test_hybrid_methods_compete_only_with_covered_policies(learn):
    assert (
        compute_suboptimality(
            LOCK, learn(LOCK, sample_dataset(LOCK, create_near_optimal_policy(LOCK), 50), 10, episodes=20)
        )
        == 0
    )
    assert compute_suboptimality(LOCK, learn(LOCK, DECOY_DATASET, 10, episodes=20)) == pytest.approx(0.8)


def test_a_seed_fixes_a_trace():
    mdp = theory.random_mdp(4, 2, 3)
    first, again, other = (theory.hyq(mdp, None, 3, episodes=5, seed=seed).functions for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def test_pooled_buffer_weights_transitions_equally_and_dropped_dataset_has_no_weight():
    offline_mdp, real = (MDP([[[1]]], [[reward]], [1], horizon=1) for reward in (1, 0))
    for offline_share, fits in {0.5: [1, 0.5, 0.5], "pooled": [1, 0.25, 1 / 7], "dropped": [1, 0, 0]}.items():
        trace = theory.hyq(
            real, sample_dataset(offline_mdp, [0], 1), 2, episodes=3, offline_share=offline_share
        )
        assert trace.functions.ravel() == pytest.approx(fits)


@SEEDS
def test_generative_fqi_needs_only_completeness(seed):
    mdp, linear = theory.linear_mdp(6, 3, 4, dimension=3, seed=seed)
    assert (
        compute_suboptimality(mdp, theory.generative_fqi(mdp, 300, function_class=linear, seed=seed)) < 0.005
    )
    assert compute_suboptimality(LOCK, theory.generative_fqi(LOCK, 1)) == 0


def test_generative_fqi_fails_in_a_class_that_is_not_complete():
    by_action = Linear(np.tile(np.eye(3), (2, 1, 1)))  # It ignores the state, so all next values are equal.
    assert theory.inherent_bellman_error(LOCK, by_action) > 0
    assert compute_suboptimality(
        LOCK, theory.generative_fqi(LOCK, 100, function_class=by_action)
    ) == pytest.approx(0.8)


@pytest.mark.parametrize("kind", ["Q", "V"])
def test_bilinear_ucb_eliminates_all_but_the_optimal_function(kind):
    mdp = theory.random_mdp(3, 2, 3, seed=1)
    alternatives = [theory.random_mdp(3, 2, 3, seed=seed).optimal_q() + 1 for seed in range(2, 10)]
    trace = theory.bilinear_ucb(mdp, Finite([*alternatives, mdp.optimal_q()]), 12, episodes=3000, kind=kind)
    assert mdp.value(trace.policies[0]) < mdp.optimal_value() - 0.1
    assert (trace.functions[-1] == mdp.optimal_q()).all()

    plain = create_lock(decoy_reward=0)
    trace = theory.bilinear_ucb(plain, Finite.product(TABLES, 4), 12, episodes=500, kind=kind)
    assert compute_suboptimality(plain, trace) == 0
    assert trace.steps[-1] == 12 * 500 * {"Q": 4, "V": 10}[kind]


@pytest.mark.parametrize("kind", ["Q", "V"])
def test_bilinear_ucb_requires_realizability(kind):
    """A tenth of Q* gives the optimal policy too, but predicts less than the decoy and is never selected."""
    decoy = np.zeros(LOCK.shape)
    decoy[0, 0, 0] = 0.2
    trace = theory.bilinear_ucb(LOCK, Finite([LOCK.optimal_q() / 10, decoy]), 5, episodes=500, kind=kind)
    assert LOCK.value(trace.policies) == pytest.approx(0.2)


def create_many_arm_mdp():
    """Action 0 wins with probability 0.7 and dominates the dataset. Each of 20 others wins with 0.3."""
    win_probabilities = np.tile([0.7] + [0.3] * 20, (2, 1))
    rewards = np.zeros((2, 2, 21))
    rewards[1, 1] = 1
    mdp = MDP(np.stack([1 - win_probabilities, win_probabilities], axis=-1), rewards, [1, 0])
    return mdp, np.array([[[0.95] + [0.0025] * 20] * 2, [[1] + [0] * 20] * 2])


@SEEDS
@pytest.mark.parametrize("function_class", [theory.Tabular(), Linear(np.eye(42).reshape(2, 21, 42))])
def test_pevi_ignores_overestimated_rare_actions_but_requires_coverage(function_class, seed):
    mdp, behavior_policy = create_many_arm_mdp()
    dataset = sample_dataset(mdp, behavior_policy, 500, seed)
    assert compute_suboptimality(
        mdp, theory.pevi(mdp, dataset, function_class=function_class, penalty=2)
    ) == pytest.approx(0)
    assert compute_suboptimality(
        mdp, theory.pevi(mdp, dataset, function_class=function_class, penalty=0)
    ) == pytest.approx(0.4)
    uncovered = sample_dataset(mdp, [1, 1], 500, seed)
    assert compute_suboptimality(
        mdp, theory.pevi(mdp, uncovered, function_class=function_class, penalty=2)
    ) == pytest.approx(0.4)


def test_confidence_widths_match_their_formulas():
    rows = Regression(np.zeros(4, int), np.ones(4, int), np.array([0, 1, 1, 1.0]), np.full(4, 0.25))
    table = Pessimistic(LOCK.spaces, Features({}, {}), OracleConfig(), 0.5).fit(rows, None, None)["table"]
    assert table[0] == pytest.approx([0, 0.75 - 0.5 * (np.sqrt(0.75 * 0.25 / 4) + 1 / 4), 0])
    table = create_oracle(LOCK, Linear(np.eye(6).reshape(2, 3, 6)), 0.5).fit(rows, None, None)["table"]
    assert table[0] == pytest.approx([0, 3 / 5 - 0.5 / np.sqrt(5), 0])


def test_tabular_learners_reject_non_tabular_settings():
    with pytest.raises(InputError, match="pevi is tabular"):
        Pevi(driver.create_task_spec(LOCK), Pevi.Config(oracle="linear"))
    with pytest.raises(InputError, match="sysid needs a Discrete action space"):
        SysId(TaskSpec(theory.LinearSystem([[1]], [[1]], 2).spaces, 2, None), SysId.Config())


def create_two_arm_mdp(probability):
    """Action 0 wins with probability 0.6 and action 1 with `probability`. The reward comes a step later."""
    win_probabilities = np.tile([0.6, probability], (2, 1))
    return MDP(
        np.stack([1 - win_probabilities, win_probabilities], axis=-1),
        [[[0, 0], [0, 0]], [[0, 0], [1, 1]]],
        [1, 0],
    )


def model_free(mdp, dataset, probabilities, **options):
    members = Finite([create_two_arm_mdp(probability).optimal_q() for probability in probabilities])
    return theory.model_free_pessimism(mdp, dataset, members, **options)


def model_based(mdp, dataset, probabilities, **options):
    return theory.model_based_pessimism(
        mdp, dataset, [create_two_arm_mdp(probability) for probability in probabilities], **options
    )


@SEEDS
@pytest.mark.parametrize("learn", [model_free, model_based])
def test_version_spaces_select_an_action_only_if_the_dataset_supports_it(learn, seed):
    probabilities, poor, good = (0.9, 0.5, 0.1), create_two_arm_mdp(0.1), create_two_arm_mdp(0.9)
    assert compute_suboptimality(
        poor, learn(poor, sample_dataset(poor, [0, 0], 2000, seed), probabilities)
    ) == pytest.approx(0)
    both = sample_dataset(good, good.uniform_policy(), 2000, seed)
    assert compute_suboptimality(good, learn(good, both, probabilities)) == pytest.approx(0)
    assert compute_suboptimality(good, learn(good, both, probabilities, threshold=np.inf)) == pytest.approx(
        0.3
    )
    # They fail where the optimum is not covered, and where the truth is not in the class.
    assert compute_suboptimality(
        good, learn(good, sample_dataset(good, [0, 0], 2000, seed), probabilities)
    ) == pytest.approx(0.3)
    assert compute_suboptimality(
        poor, learn(poor, sample_dataset(poor, [0, 0], 2000, seed), (0.9, 0.8))
    ) == pytest.approx(0.5)


def test_likelihood_includes_terminations():
    """Action 0 terminates with probability 0.9, so a model with probability 0.1 is far less likely."""

    def create_task(termination_probability):
        return MDP(
            [[[1 - termination_probability, termination_probability], [1, 0]], [[0, 1], [0, 1]]],
            [[1, 0.7], [0, 0]],
            [1, 0],
            horizon=2,
        )

    rows = sample_dataset(create_task(0.9), [0, 0], 100).table.take(slice(100))
    terminated = rows.next_observations[""] == 1
    rows = replace(
        rows, next_observations=rows.observations, terminations=terminated, truncations=~terminated
    )
    dataset = Dataset.from_transitions(rows, create_task(0.9).spaces)
    assert (
        compute_suboptimality(
            create_task(0.9),
            theory.model_based_pessimism(create_task(0.9), dataset, [create_task(0.1), create_task(0.9)]),
        )
        == 0
    )


@SEEDS
def test_model_free_game_matches_its_definition(seed):
    mdp, rng = theory.random_mdp(2, 2, 2, seed=seed), np.random.default_rng(seed)
    policies = rng.dirichlet([0.3, 0.3], (6, 2, 2))
    members = np.concatenate([mdp.q_values(policies), mdp.optimal_q() + rng.normal(0, 0.2, (10, 2, 2, 2))])
    dataset = sample_dataset(mdp, mdp.uniform_policy(), 20, seed)
    rows = dataset.transitions()

    def compute_excess_loss(f, policy, h):
        future = (f[1] * policy[1]).sum(-1)[rows.next_observations] if h == 0 else 0
        errors = [(g[h, rows.observations, rows.actions] - rows.rewards - future) ** 2 for g in (f, *members)]
        losses = np.array(errors)[:, rows.steps == h].mean(1)
        return losses[0] - losses.min()

    for threshold in (0.01, 0.03, 0.1):
        worst = [
            min(
                mdp.start @ (f[0] * policy[0]).sum(-1)
                for f in members
                if max(compute_excess_loss(f, policy, h) for h in (0, 1)) <= threshold
            )
            for policy in policies
        ]
        trace = theory.model_free_pessimism(mdp, dataset, Finite(members), policies, threshold=threshold)
        assert trace.policy == pytest.approx(policies[np.argmax(worst)])


RESET_METHODS = {
    "psdp": lambda mdp, mu, **options: theory.psdp(mdp, mu, episodes=5000, **options),
    "cpi": lambda mdp, mu, **options: theory.cpi(mdp, mu, 40, episodes=1000, **options),
}


@SEEDS
@pytest.mark.parametrize("method", RESET_METHODS)
def test_resets_that_cover_the_optimum_find_it(method, seed):
    mdp = theory.random_mdp(3, 2, 3, seed=seed)
    assert (
        compute_suboptimality(
            mdp, RESET_METHODS[method](mdp, mdp.occupancy(create_near_optimal_policy(mdp)), seed=seed)
        )
        < 0.01
    )
    mdp, linear = theory.linear_mdp(6, 3, 3, dimension=3, seed=seed)
    assert (
        compute_suboptimality(
            mdp, RESET_METHODS[method](mdp, np.full(6, 1 / 6), function_class=linear, seed=seed)
        )
        < 0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", RESET_METHODS)
def test_resets_that_do_not_cover_the_optimum_fail(method):
    assert compute_suboptimality(LOCK, RESET_METHODS[method](LOCK, [1, 0])) < 0.01
    assert compute_suboptimality(LOCK, RESET_METHODS[method](LOCK, LOCK.occupancy([0, 0]))) > 0.75


def test_cpi_moves_in_small_steps_that_improve_its_objective():
    trace = theory.cpi(LOCK, [1, 0], 10, episodes=2000)
    objective = (trace.policies * LOCK.q_values(trace.policies))[:, :, 0].sum(-1).mean(1)
    assert (np.diff(objective) > 0).all()
    assert np.abs(np.diff(trace.policies, axis=0)).max() < 0.3


@SEEDS
def test_a_model_for_each_step_is_tabular_hyq(seed):
    mdp = theory.random_mdp(4, 3, 3, seed=seed)
    dataset = sample_dataset(mdp, mdp.uniform_policy(), 30, seed)
    model, model_free = (
        learn(mdp, dataset, 3, episodes=7) for learn in (theory.system_identification, theory.hyq)
    )
    assert model.functions == pytest.approx(model_free.functions, abs=1e-6)


def test_a_stationary_model_shares_data_between_steps_and_needs_the_mdp_to_allow_that():
    mdp = theory.random_mdp(4, 2, 6, stationary=True)
    one_step = MDP(mdp.transitions[:1], mdp.rewards[:1], mdp.start)
    rows = theory.sample_log(one_step, np.full((4, 2), 1 / 8), 20_000).table.take(slice(None))
    unnumbered = Dataset.from_transitions(replace(rows, steps=None), mdp.spaces)
    assert unnumbered.table.steps is None
    learner = SysId(driver.create_task_spec(mdp), SysId.Config())
    ((state, _),) = driver.run_learner(learner, mdp, unnumbered, rounds=0, iteration_steps=0, seed=0)
    planned = state.policy.values(enumerate_policy_inputs(mdp)).reshape(mdp.shape)
    assert planned == pytest.approx(mdp.optimal_q(), abs=0.05)

    dataset = sample_dataset(LOCK, create_near_optimal_policy(LOCK), 200)
    assert (
        compute_suboptimality(
            LOCK, theory.system_identification(LOCK, dataset, 10, episodes=20, stationary=True)
        )
        > 0.7
    )


CART = theory.LinearSystem([[1, 0.2], [0, 1]], [[0], [0.2]], horizon=20)


def simulate_cost(system, gains):
    rng = np.random.default_rng(0)
    states, total = system.sample_starts(20_000, rng), 0
    for h, gain in enumerate(gains):
        rewards, states = system.sample(h, states, states @ gain.T, rng)
        total -= rewards.mean()
    return total


def test_riccati_beats_every_nearby_controller_and_the_cost_is_the_simulated_one():
    rng, gains = np.random.default_rng(0), CART.optimal_gains()
    assert all(CART.cost(gains + rng.normal(0, 0.01, gains.shape)) > CART.cost(gains) for _ in range(20))
    assert simulate_cost(CART, gains) == pytest.approx(CART.cost(gains), rel=0.03)


@SEEDS
def test_linear_identification_requires_excited_controls(seed):
    best = CART.cost(CART.optimal_gains())
    gains = theory.linear_system_identification(CART, CART.sample_log(500, seed=seed), 5, episodes=10)
    assert CART.cost(gains[-1]) < 1.01 * best
    unexcited = CART.sample_log(500, excitation=0, seed=seed)
    assert CART.cost(theory.linear_system_identification(CART, unexcited, 5, episodes=10)[-1]) > 5 * best


def test_a_system_that_diverges_stops_the_run():
    system = theory.LinearSystem([[3]], [[1]], horizon=200)
    with pytest.raises(RunError, match="diverges"):
        theory.linear_system_identification(system, system.sample_log(10, excitation=0), 2)


def test_online_data_corrects_a_misspecified_linear_model():
    class Saturating(theory.LinearSystem):
        def sample(self, h, states, actions, seed):
            rewards, next_states = super().sample(h, states, actions, seed)
            return rewards, next_states + actions.clip(-2, 2) - actions

    system = Saturating([[1]], [[1]], horizon=10, r=[[0.01]])
    # Most offline controls saturate, so the offline fit underestimates B, and the controller overshoots.
    gains = theory.linear_system_identification(
        system, system.sample_log(2000, excitation=4), 10, episodes=50
    )
    assert simulate_cost(system, gains[-1]) < 0.7 * simulate_cost(system, gains[0])


def sample_partial_dataset(covered_steps):
    """A dataset of the lock whose actions are correct for `covered_steps` steps, and wrong afterwards."""
    actions = [(action + (h >= covered_steps)) % 3 for h, action in enumerate(COMBINATION)]
    return sample_dataset(LOCK, np.transpose([actions, actions]), 200)


@SEEDS
def test_finetuning_explores_beyond_the_datasets_coverage(seed):
    def finetune(dataset, switch_step):
        return theory.policy_finetuning(LOCK, dataset, 15, switch_step=switch_step, episodes=20, seed=seed)

    assert compute_suboptimality(LOCK, finetune(sample_partial_dataset(2), 2)) == 0
    assert compute_suboptimality(LOCK, finetune(sample_partial_dataset(4), 4)) == 0
    assert compute_suboptimality(LOCK, finetune(None, 0)) == 0  # UCBVI
    assert (
        compute_suboptimality(LOCK, finetune(sample_partial_dataset(1), 2)) > 0.5
    )  # switch_step is past the coverage.


@pytest.mark.slow
def test_optimism_solves_a_lock_that_random_tie_breaking_does_not():
    mdp = theory.lock_mdp(list(itertools.islice(itertools.cycle(COMBINATION), 10)), actions=3)
    assert (
        compute_suboptimality(
            mdp, theory.policy_finetuning(mdp, None, 60, switch_step=0, episodes=20, penalty=0.1)
        )
        == 0
    )
    assert compute_suboptimality(mdp, theory.hyq(mdp, None, 60, episodes=20)) > 0.99


@pytest.mark.slow
def test_optimism_is_not_capped_by_the_small_rewards_seen_so_far():
    """RiverSwim: moving down gives a small immediate reward, and moving up gives 1 in the last state."""
    down, up = (np.eye(8)[np.clip(np.arange(8) + move, 0, 7)] for move in (-1, 1))
    rewards = np.zeros((8, 2))
    rewards[0, 0], rewards[-1, 1] = 0.005, 1
    river = MDP(np.stack([down, 0.8 * up + 0.2 * np.eye(8)], axis=1), rewards, np.eye(8)[0], horizon=12)
    assert (
        compute_suboptimality(river, theory.policy_finetuning(river, None, 60, switch_step=0, episodes=10))
        < 0.05
    )


@pytest.mark.parametrize("algo", ["pevi", "sysid", "hoovi"])
def test_the_tabular_learners_train_and_their_saved_policies_are_optimal(algo, tmp_path):
    settings = {"check_episodes": 2, "test_episodes": 2}
    dataset = sample_dataset(LOCK, create_near_optimal_policy(LOCK), 200)
    if algo == "sysid":
        settings["stationary"] = False
    hybridrl.train(
        lambda: theory.MDPEnv(LOCK), dataset, algo=algo, steps=512, out=tmp_path, settings=settings
    )
    assert LOCK.value(theory.policy_table(LOCK, hybridrl.load_policy(tmp_path))) == 1


def test_dagger_learns_uncovered_states_and_matches_its_expert():
    mdp = theory.random_mdp(6, 3, 4)
    dataset = sample_dataset(mdp, mdp.optimal_policy(), 2)
    assert compute_suboptimality(mdp, theory.cloning(mdp, dataset)) > 0.1
    assert compute_suboptimality(
        mdp, theory.cloning(mdp, sample_dataset(mdp, mdp.optimal_policy(), 2000))
    ) == pytest.approx(0)
    assert compute_suboptimality(
        mdp, theory.dagger(mdp, dataset, mdp.optimal_policy(), 4, episodes=500)
    ) == pytest.approx(0)
    assert compute_suboptimality(LOCK, theory.dagger(LOCK, None, [0, 0], 4, episodes=50)) == pytest.approx(
        0.8
    )
