"""`act`, `act_batch` and `reset`, for stateless and stateful policies."""

from pathlib import Path

import numpy as np
import pytest
from filter_policy import FilterPolicy, compute_expected_actions
from gymnasium import spaces as gym

import hybridrl
from hybridrl import InputError, SavedPolicy
from hybridrl.core.spaces import select
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.exports.validation import sample_values

RELEASED_RUNS = Path(__file__).parents[2] / "released" / "runs"
OBSERVATIONS = np.random.default_rng(0).normal(size=(40, 3, 4)).astype(np.float32)  # (steps, rows, features)


class SumPolicy:
    """Returns the sum of a Tuple observation's two parts."""

    spaces = describe_spaces(gym.Tuple([gym.Discrete(5), gym.Discrete(50)]), gym.Discrete(60))

    def choose(self, policy_input, rng):
        return policy_input.observations["0"] + policy_input.observations["1"]


@pytest.fixture
def policy():
    return SavedPolicy(FilterPolicy())


@pytest.mark.parametrize(
    "run_directory",
    sorted(path for path in RELEASED_RUNS.iterdir() if "chunks" not in path.name),  # The stateless ones.
    ids=lambda path: path.name,
)
def test_act_batch_equals_act_on_each_row(run_directory):
    policy, rng = hybridrl.load_policy(run_directory), np.random.default_rng(0)
    space, action_space = policy.spaces.observation, policy.spaces.action
    batch = {part.name: sample_values(part, 20, rng) for part in space.leaves}
    rows, steps = [space.join(select(batch, row)) for row in range(20)], rng.integers(4, size=20)
    masks = rng.random((20, action_space.count)) < 0.6 if action_space.is_discrete else None
    policy.reset()
    policy.reset([0])
    expected = [policy.act(rows[i], steps[i], None if masks is None else masks[i]) for i in range(20)]
    assert not policy.is_stateful
    assert policy.act_batch(space.join(batch), steps, masks) == pytest.approx(np.array(expected), abs=1e-5)
    assert policy.act_batch(rows, steps, masks) == pytest.approx(np.array(expected), abs=1e-5)
    assert np.array_equal(policy.act_batch(rows, 1), policy.act_batch(rows, [1] * 20))


def test_a_list_holds_rows_and_a_tuple_holds_parts():
    policy = SavedPolicy(SumPolicy())
    assert policy.act_batch([(1, 2), (3, 40)]).tolist() == [3, 43]
    assert policy.act_batch((np.array([1, 2]), np.array([3, 40]))).tolist() == [4, 42]


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        (((1, 2), (3, 4)), "is a tuple, not an array"),
        ((np.array([1, 2]), np.array([3])), "number of rows is 1 and 2"),
        ((1, 2), "leading batch axis"),
        ([], "non-empty"),
        ([(1, 2), (5, 2)], r"\[5\] is outside its space, from 0 to 4"),
        ((np.array([1.5]), np.array([3])), "int64"),
    ],
)
def test_an_invalid_batch_is_rejected(observations, message):
    with pytest.raises(InputError, match=message):
        SavedPolicy(SumPolicy()).act_batch(observations)


def test_an_additive_mask_allows_its_zeros(policy):
    policy.reset()
    assert [policy.act(OBSERVATIONS[0, 0], mask=mask) for mask in ([-np.inf, 0], [0, -np.inf])] == [1, 0]
    policy.reset()
    assert policy.act_batch(OBSERVATIONS[0, :2], masks=[[-np.inf, 0], [0, -np.inf]]).tolist() == [1, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda policy: policy.act(OBSERVATIONS[0, 0]),
        lambda policy: policy.act(OBSERVATIONS[0, 0], step=0),
        lambda policy: policy.act_batch(OBSERVATIONS[0]),
        lambda policy: policy.reset([0]),
    ],
)
def test_a_stateful_policy_that_was_never_reset_raises(policy, call):
    with pytest.raises(InputError, match="stateful and was never reset"):
        call(policy)


def test_reset_starts_an_independent_episode(policy):
    for row in range(3):
        policy.reset()
        actions = [policy.act(observation) for observation in OBSERVATIONS[:, row]]
        assert actions == compute_expected_actions(OBSERVATIONS[:, row])
    assert actions != [compute_expected_actions([observation])[0] for observation in OBSERVATIONS[:, 2]]


@pytest.mark.parametrize("rows", [[1], 1, np.array([False, True, False])])
def test_resetting_a_row_leaves_the_other_rows_unchanged(policy, rows):
    policy.reset()
    policy.reset(rows)
    first_actions = [policy.act_batch(batch) for batch in OBSERVATIONS[:15]]
    policy.reset([])
    policy.reset(rows)
    later_actions = [policy.act_batch(OBSERVATIONS[step], [step, step - 15, step]) for step in range(15, 40)]
    first_episode, second_episode = map(compute_expected_actions, np.split(OBSERVATIONS[:, 1], [15]))
    assert np.transpose(first_actions + later_actions).tolist() == [
        compute_expected_actions(OBSERVATIONS[:, 0]),
        first_episode + second_episode,
        compute_expected_actions(OBSERVATIONS[:, 2]),
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: policy.act(OBSERVATIONS[0, 0]), r"3 episode\(s\) from act_batch\(\), but act\(\)"),
        (lambda policy: policy.act_batch(OBSERVATIONS[0, :2]), r"was given 2\. Call reset\(\)"),
        (lambda policy: policy.act_batch(OBSERVATIONS[0], [5, 0, 5]), "row 1 is for step=5, but step=0"),
        (lambda policy: policy.act_batch(OBSERVATIONS[0], 6), "step=5, but step=6"),
        (lambda policy: policy.act_batch(OBSERVATIONS[0], [5, 5]), "steps must be"),
        (lambda policy: policy.act_batch(OBSERVATIONS[0], 5.0), "steps must be"),
        (lambda policy: policy.act_batch(OBSERVATIONS[0], masks=[1, 1]), r"masks must have shape \(3, 2\)"),
        (lambda policy: policy.act_batch(OBSERVATIONS[0] * np.nan), "NaN"),
        (lambda policy: policy.act_batch(OBSERVATIONS[0, 0]), "leading batch axis"),
        (lambda policy: policy.reset([3]), "batch of 3 rows"),
        (lambda policy: policy.reset([True, False]), "batch of 3 rows"),
        (lambda policy: policy.reset([0, 1, 0]), "convert it to booleans"),
    ],
)
def test_a_rejected_call_leaves_the_state_unchanged(policy, call, message):
    policy.reset()
    actions = [policy.act_batch(batch) for batch in OBSERVATIONS[:5]]
    with pytest.raises(InputError, match=message):
        call(policy)
    actions += [policy.act_batch(batch) for batch in OBSERVATIONS[5:]]
    assert np.transpose(actions).tolist() == list(map(compute_expected_actions, OBSERVATIONS.swapaxes(0, 1)))


def test_act_detects_a_new_episode_or_another_method_without_a_reset(policy):
    policy.reset()
    policy.act(OBSERVATIONS[0, 0], step=0)
    with pytest.raises(InputError, match=r"step=1, but step=0 was given\. Call reset\(\)"):
        policy.act(OBSERVATIONS[0, 0], step=0)
    with pytest.raises(InputError, match=r"from act\(\), but act_batch\(\)"):
        policy.act_batch(OBSERVATIONS[0, :1])
    policy.reset()
    assert policy.act_batch(OBSERVATIONS[0]).shape == (3,)


def test_a_loaded_policy_has_no_episode_in_progress(policy, tmp_path):
    policy.reset()
    policy.act(OBSERVATIONS[0, 0])
    policy.save(tmp_path / "policy.safetensors")
    with pytest.raises(InputError, match="never reset"):
        hybridrl.load_policy(tmp_path).act(OBSERVATIONS[0, 0])


@pytest.mark.parametrize(
    ("next_state", "message"),
    [
        (None, "must be a dict with the keys"),
        ({"filtered": np.zeros((1, 4))}, "must be a dict with the keys"),
        ({"filtered": np.zeros(4), "count": [1]}, r"'filtered' was created as float32 with shape \(1, 4\)"),
        ({"filtered": np.zeros((1, 4)), "count": [0.5]}, "'count' was created as int64.*became float64"),
    ],
)
def test_a_next_state_of_another_structure_is_rejected(policy, next_state, message):
    policy.model.choose_with_state = lambda policy_input, state, rng: (np.zeros(1, int), next_state)
    policy.reset()
    with pytest.raises(InputError, match=message):
        policy.act(OBSERVATIONS[0, 0])
