from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from vector_envs import RUNNER_TYPES, register_env

import hybridrl
from hybridrl import InputError
from hybridrl.core.action_masks import parse_action_masks, resolve_empty_masks

ADDITIVE_MASKS = np.array([[-np.inf, 0, 0], [0, 0, -1e9], [0, 0, 0]])
AMBIGUOUS_MASKS = np.array([[-1.0, 0, 0]] * 3)
LEARNERS = [
    {"oracle": "tabular", "horizon": 3},
    {"algo": "deep-hyq"},
    {"algo": "ppo", "round_steps": 128},
]


class MaskedChain(gym.Env):
    """Three steps, each with its row of `masks`. A forbidden action raises, so the best return is 6."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(3)

    def __init__(self, masks=ADDITIVE_MASKS):
        self.masks = masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {"action_mask": self.masks[0].copy()}

    def step(self, action):
        assert self.masks[self.state, action] == 0, f"action={action} is forbidden in state={self.state}"
        reward = 2.0 * (action == 1)
        self.state += 1
        return self.state, reward, self.state == 3, False, {"action_mask": self.masks[self.state % 3].copy()}


@pytest.mark.parametrize(
    "mask",
    [
        [False, True, True],
        [0, 1, 1],
        np.uint8([0, 255, 1]),
        [0.0, 0.5, 0.5],
        [-np.inf, 0, 0],
        [-1000, 0, 0],
        np.float32([np.finfo(np.float32).min, 0, 0]),
    ],
    ids=str,
)
def test_indicator_and_additive_masks_allow_the_same_actions(mask):
    parsed = parse_action_masks(mask)
    assert (parsed.dtype, parsed.tolist()) == (bool, [False, True, True])


@pytest.mark.parametrize(
    "mask", [[-1, 0, 0], [-1, 1, 1], [-np.inf, 1, 0], [np.nan, 1, 1], ["yes", "no"], [None, 1]], ids=str
)
def test_an_ambiguous_mask_is_rejected_with_its_values(mask):
    with pytest.raises(InputError, match=rf"must hold 1 for an allowed action.*values include.*'{mask[0]}'"):
        parse_action_masks(mask)


def test_a_parsed_mask_does_not_share_memory_with_the_environment():
    mask = np.array([True, False])
    assert not np.shares_memory(parse_action_masks(mask), mask)


def test_a_row_with_no_allowed_action_allows_all():
    masks = np.array([[False, False], [True, False]])
    assert resolve_empty_masks(masks).tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("runner_type", RUNNER_TYPES)
def test_random_actions_cover_exactly_what_an_additive_mask_allows(runner_type, monkeypatch):
    rows = hybridrl.collect(register_env(monkeypatch, MaskedChain, runner_type), steps=600).transitions()
    assert [set(rows.actions[rows.observations == state]) for state in range(3)] == [
        {1, 2},
        {0, 1},
        {0, 1, 2},
    ]


@pytest.mark.slow
@pytest.mark.parametrize("runner_type", RUNNER_TYPES)
@pytest.mark.parametrize("settings", LEARNERS, ids=str)
def test_training_obeys_an_additive_mask(runner_type, settings, monkeypatch):
    env_id = register_env(monkeypatch, MaskedChain, runner_type)
    run = hybridrl.train(env_id, steps=1024, settings=settings | {"test_episodes": 5})
    assert run.summary["return_mean"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("settings", LEARNERS[:2], ids=str)
def test_an_agent_obeys_an_additive_mask(settings):
    env = MaskedChain()
    agent = hybridrl.Agent(env.observation_space, env.action_space, settings=settings)
    for _ in range(200):
        (observation, info), terminated = env.reset(), False
        while not terminated:
            action = agent.act(observation, info["action_mask"])
            next_observation, reward, terminated, _, info = env.step(action)
            agent.observe(
                observation, action, reward, next_observation, terminated, next_mask=info["action_mask"]
            )
            agent.update()
            observation = next_observation
    assert [agent.policy.act(state, state, mask) for state, mask in enumerate(ADDITIVE_MASKS)] == [1, 1, 1]
    assert agent.policy.act(0, 0, [0, -np.inf, -np.inf]) == 0


@pytest.mark.parametrize("runner_type", RUNNER_TYPES)
def test_training_rejects_an_ambiguous_mask(runner_type, monkeypatch):
    env_id = register_env(monkeypatch, partial(MaskedChain, AMBIGUOUS_MASKS), runner_type)
    with pytest.raises(InputError, match=r"An action mask must hold.*'-1\.0'"):
        hybridrl.train(env_id, settings=LEARNERS[0])


def test_an_agent_rejects_an_ambiguous_mask():
    agent = hybridrl.Agent(MaskedChain.observation_space, MaskedChain.action_space, settings=LEARNERS[0])
    with pytest.raises(InputError, match="An action mask must hold"):
        agent.act(0, AMBIGUOUS_MASKS[0])
    with pytest.raises(InputError, match="An action mask must hold"):
        agent.observe(0, 1, 0, 1, next_mask=AMBIGUOUS_MASKS[1])
    assert agent.steps == 0
