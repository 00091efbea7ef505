import math
from functools import partial

import gymnasium as gym
import jax
import numpy as np
import probes
import pytest
from scipy.stats import norm

import hybridrl
from hybridrl.algorithms.ppo import ClippedLoss, PpoBatch, PpoConfig, PpoState, rescale_value_heads
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.rollout import Rollout, compute_discounted_sums
from hybridrl.data.buffers.transition_buffers import ReplayBuffer
from hybridrl.envs.factory import EnvFactory
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets.epochs import Epochs, EpochTrainState
from hybridrl.nets.features import Features
from hybridrl.nets.moments import Moments
from hybridrl.nets.policy_value import create_policy_value
from hybridrl.runs.training.loop import learn
from hybridrl.runs.training.plan import EnvInfo, make_plan

SMALL = {"algo": "ppo", "round_steps": 128, "batch_size": 32, "hidden": (16,), "learning_rate": 3e-3}


def create_network(actions):
    return create_policy_value(describe_spaces(gym.spaces.Discrete(2), actions))


def train_ppo(env, **settings):
    env_factory, rng = EnvFactory(env, {}), np.random.default_rng(0)
    plan = make_plan(SMALL | settings, EnvInfo(env_factory.spaces, None, None, {}), None, None, None)
    learner, runner = plan.learner, env_factory.create_runner(plan.learner.collector.width, rng, None)
    *_, state = learn(learner, learner.init(plan.sources, rng), plan.sources, runner, plan.steps, rng)
    return learner, state


@pytest.mark.slow
def test_the_loss_matches_its_closed_form():
    network = create_network(gym.spaces.Discrete(3))
    weights = jax.tree.map(np.zeros_like, network.init(np.random.default_rng(0), (4,), 1))
    weights["logits"]["bias"] = np.log([3, 1, 100], dtype=np.float32)  # 3/4 and 1/4, once masked.
    weights["values"]["bias"] = np.float32([2])
    batch = PpoBatch(
        observations={"": np.zeros(4, int)},
        masks=np.tile([True, True, False], (4, 1)),
        actions=np.array([0, 0, 1, 1]),
        old_outputs=np.zeros((4, 3), np.float32),  # So the ratios are 1.5, 1.5, 0.5 and 0.5.
        advantages=np.float32([1, -2, 3, -4]),
        returns=np.float32([[2], [3], [0], [2]]),
    )
    loss = ClippedLoss(network, PpoConfig(clip=0.2, value_weight=0.5, entropy_weight=0.1))
    gain = (1.2 * 1 + 1.5 * -2 + 0.5 * 3 + 0.8 * -4) / 4
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    assert jax.jit(loss)(weights, batch, Features({}, {})) == pytest.approx(
        0.5 * 5 / 4 - gain - 0.1 * entropy
    )


def test_advantages_match_their_closed_form():
    """Episode 0 terminates, episode 1 is truncated, and episode 2 is unfinished."""
    replay = ReplayBuffer(create_network(gym.spaces.Discrete(2)).spaces, 9)

    def add(episodes, steps, rewards, terminated=(False, False), truncated=(False, False)):
        zeros, columns = np.zeros(len(episodes), int), (terminated, truncated, steps, episodes)
        replay.add(Transitions({"": zeros}, zeros, np.array(rewards), {"": zeros}, *map(np.array, columns)))

    add([7, 8], [0, 0], [9, 9], terminated=[True, True])  # An earlier iteration, so that the ring wraps.
    add([0, 1], [0, 0], [1, 3])
    add([0, 1], [1, 1], [2, 4], terminated=[True, False], truncated=[False, True])
    add([2], [0], [5], terminated=[False], truncated=[False])
    rollout = Rollout.since(2, replay)
    errors = rollout.compute_td_errors(np.array([1.0, 4, 2, 6, 3]), np.full(5, 8.0), discount=0.5)
    assert errors.tolist() == [1 + 2 - 1, 2 + 0 - 4, 3 + 3 - 2, 4 + 4 - 6, 5 + 4 - 3]
    assert compute_discounted_sums(errors, 0.25, rollout.next_row_indices).tolist() == [1.5, -2, 4.5, 2, 6]


def test_a_long_discounted_sum_is_geometric():
    sums = compute_discounted_sums(np.ones(100), 0.9, np.append(np.arange(1, 100), -1))
    assert sums == pytest.approx((1 - 0.9 ** np.arange(100, 0, -1)) / 0.1)


@pytest.mark.slow
def test_an_action_at_a_bound_has_the_whole_tail():
    network = create_network(gym.spaces.Box(0, 10, (1,)))
    outputs, actions = np.tile(np.float32([[0.5], [0.25]]), (3, 1, 1)), np.float32([[0], [5], [10]])
    logs = jax.jit(network.compute_log_probabilities)(outputs, None, actions)
    assert logs == pytest.approx(
        [norm.logcdf(-6), math.log(1e-3 * norm.pdf(2) / 0.25), norm.logsf(2)], abs=0.02
    )


def test_a_masked_action_that_was_taken_counts_as_allowed():
    network, masks = create_network(gym.spaces.Discrete(3)), np.array([[True, False, False]])
    assert network.compute_log_probabilities(np.zeros((1, 3)), masks, np.array([1])) == pytest.approx(
        [math.log(0.5)]
    )


@pytest.mark.slow
def test_a_standard_deviation_that_reached_its_bound_still_has_a_gradient():
    learner, state = train_ppo(
        lambda: probes.ContinuousActionWrapper(probes.delayed_reward()), steps=2000, entropy_weight=100
    )
    network, observations = learner.network, {"": jax.numpy.zeros(1, int)}

    def deviation(weights):
        return network.apply(weights, state.features, observations)[0][0, 1, 0]

    widest, gradients = jax.jit(jax.value_and_grad(deviation))(state.train_state.weights)
    assert (widest, gradients["deviation"]["log"][0]) == pytest.approx((2, 2), abs=1e-3)


@pytest.mark.slow
def test_integer_actions_are_as_likely_as_they_are_sampled():
    network = create_network(gym.spaces.Box(2, 5, (1,), int))
    outputs = np.tile(np.float32([[0.3], [0.6]]), (20_000, 1, 1))
    samples = network.sample_actions(outputs, None, np.random.default_rng(0))
    probabilities = np.exp(
        jax.jit(network.compute_log_probabilities)(outputs[:4], None, np.arange(2, 6)[:, None])
    )
    assert probabilities == pytest.approx(
        np.diff(norm.cdf([-np.inf, -0.5, 0, 0.5, np.inf], 0.3, 0.6)), abs=1e-3
    )
    assert probabilities == pytest.approx(np.bincount(samples[:, 0] - 2) / len(samples), abs=0.01)


def test_a_new_scale_keeps_the_values():
    head = {"weight": np.float32([[1], [2]]), "bias": np.float32([3])}
    state = PpoState(EpochTrainState({"values": head}, None), None, Moments(1, 10.0, 4.0))
    new = rescale_value_heads(state, Moments(1, -4.0, 16.0)).train_state.weights["values"]
    assert new["weight"][:, 0] == pytest.approx([0.5, 1], rel=1e-3)
    assert new["bias"] == pytest.approx([(10 + 2 * 3 + 4) / 4], rel=1e-3)


@pytest.mark.slow
def test_a_short_iteration_takes_fewer_updates_and_no_new_program():
    traces = []

    def loss(weights, rows, constants):
        traces.append(rows.shape)
        return (weights["only"]["bias"] * rows).mean()

    def fit(rows):
        return Epochs(2, 4, 16).fit(
            loss, start, np.ones(rows, np.float32), None, 0.1, np.random.default_rng(0)
        )

    start = EpochTrainState.create({"only": {"bias": np.float32(0)}})
    for rows, updates in [(16, 8), (5, 3), (1, 1)]:
        result = fit(rows)  # With a constant gradient, each Adam step equals the learning rate.
        assert (result.updates, result.weights["only"]["bias"]) == (
            updates,
            pytest.approx(-0.1 * updates, 1e-3),
        )
    assert traces == [(4,)]
    assert fit(20).updates == 10


class TruncationAsTermination(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "action", "value"), [(gym.Wrapper, 1, 0.99), (TruncationAsTermination, 0, 0.5)]
)
def test_a_time_limit_bootstraps(wrapper, action, value):
    learner, state = train_ppo(lambda: wrapper(probes.time_limit()), steps=2000)
    policy_input = PolicyInput({"": np.array([0, 1])}, np.zeros(2, int), None)
    assert learner.policy(state).choose(policy_input, None)[0] == action
    assert learner.values(state, policy_input) == pytest.approx([value, 1], abs=0.05)


class MatchObservation(probes.ObservationProbe):
    """Rewards each action dimension that matches the observation."""

    def __init__(self, entries):
        super().__init__(*probes.OBSERVATION_CASES["discrete"])
        self.action_space = gym.spaces.MultiDiscrete([2] * entries)

    def step(self, action):
        assert action in self.action_space
        return self.cues[self.answer], float((action == self.answer).sum()), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("entries", "kind"), [(3, "categorical"), (9, "actor")])
def test_multi_discrete_actions_few_or_many(entries, kind, tmp_path):
    hybridrl.train(partial(MatchObservation, entries), out=tmp_path, steps=3000, settings=SMALL)
    policy = hybridrl.load_policy(tmp_path)
    assert policy.model.kind == kind
    assert [policy.act(cue).tolist() for cue in (-1, 1)] == [[0] * entries, [1] * entries]


@pytest.mark.slow
def test_a_dataset_is_ignored_and_cannot_have_an_offline_ratio():
    dataset = hybridrl.collect(probes.delayed_reward, steps=50)
    train = partial(hybridrl.train, probes.delayed_reward, steps=300, settings=SMALL)
    with_log, without = (train(data).metrics[-1]["bellman_error_online"] for data in (dataset, None))
    assert with_log == without
    with pytest.raises(hybridrl.InputError, match="hnpg"):
        train(dataset, offline_share=0.5)


@pytest.mark.slow
def test_an_agent_that_updates_rarely_learns_from_all_its_steps_and_cannot_be_retrained(tmp_path):
    env = probes.delayed_reward()
    with hybridrl.Agent(env.observation_space, env.action_space, out=tmp_path, settings=SMALL) as agent:
        state = env.reset()[0]
        for step in range(1, 1281):
            after, reward, *ends, _ = env.step(action := agent.act(state))
            agent.observe(state, action, reward, after, *ends)
            state = env.reset()[0] if any(ends) else after
            if step % 256 == 0:  # Two iterations.
                agent.update()
    run = agent.close()
    assert run.metrics[-1]["updates"] == 1280 * 8 / 32
    assert [run.policy.act(state) for state in (0, 1)] == [1, 1]
    with pytest.raises(hybridrl.InputError, match="ppo learns only from its own rollouts"):
        hybridrl.retrain(run, hybridrl.collect(probes.delayed_reward, steps=10))


def test_a_replay_buffer_smaller_than_an_iteration_is_rejected():
    with pytest.raises(hybridrl.InputError, match="replay_size"):
        hybridrl.train(probes.delayed_reward, settings={"algo": "ppo", "replay_size": 500})
