"""For every policy kind, an exported model reproduces the library's actions without hybridrl."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from filter_policy import FilterPolicy, compute_expected_actions
from gymnasium import spaces as gym

import hybridrl
from hybridrl.acting.policy_kinds import BUILT_IN_KINDS
from hybridrl.cli.main import main
from hybridrl.core.spaces import select
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.exports import tracing
from hybridrl.exports.validation import sample_values
from hybridrl.nets import layers
from hybridrl.nets.actor_critic import ActorPolicy, init_actor_critic
from hybridrl.nets.categorical_policy import CategoricalPolicy
from hybridrl.nets.distributions import get_distribution_type
from hybridrl.nets.features import Features, get_encoded_size
from hybridrl.nets.mixture_actor import MixtureActorPolicy, init_embedding, init_mixture_actor
from hybridrl.nets.network import BUILT_IN
from hybridrl.nets.q_network import QNetworkPolicy, init_q_network
from hybridrl.nets.stepwise_actor import StepwiseActorPolicy, init_network
from hybridrl.nets.value_normalizer import ValueNormalizer
from hybridrl.oracles.catalogue import build_oracle
from hybridrl.oracles.oracle import OracleConfig, Regression
from hybridrl.oracles.policy import QFunction, StepwiseQPolicy
from hybridrl.runs.storage.saved_policy import SavedPolicy

RELEASED_RUNS = Path(__file__).parents[1] / "released" / "runs"
STATELESS_RELEASED_RUNS = sorted(path for path in RELEASED_RUNS.iterdir() if "chunks" not in path.name)
ROW_COUNT, HORIZON = 500, 5

VECTOR = gym.Box(-np.inf, np.inf, (4,))
IMAGE = gym.Box(0, 255, (45, 42, 3), np.uint8)
FINITE = gym.Tuple([gym.Discrete(7, start=-2), gym.MultiDiscrete([3, 4], start=[1, -2]), gym.MultiBinary(2)])
NESTED = gym.Dict(
    camera=gym.Box(0, 1, (2, 8, 8)),
    arm=gym.Dict(angles=gym.Box(-3, 3, (2, 2), np.float64), ticks=gym.Box(0, 900, (), np.int16)),
    finite=FINITE,
)
SHIFTED = gym.Discrete(4, start=-1)
MULTI_DISCRETE = gym.MultiDiscrete([[2, 3], [2, 2]], start=[[5, -1], [0, 1]], dtype=np.int16)
TORQUES = gym.Box(np.float32([-2, 0, 7]), np.float32([2, 100, 7]))


def scale_heads(weights):
    """An initial output layer is nearly zero, and would hide an error in the layers before it."""
    heads = {name: layer for name, layer in weights.items() if name.endswith("head")}
    return weights | {name: layer | {"weight": 100 * layer["weight"]} for name, layer in heads.items()}


def build_q_network(spaces, features, rng):
    return QNetworkPolicy(
        spaces, features, scale_heads(init_q_network(rng, spaces, (16, 16))), ValueNormalizer(3, 2)
    )


def build_categorical(spaces, features, rng):
    weights = BUILT_IN.init_model(rng, spaces.observation, spaces.action.count, (16, 16), is_large=False)
    return CategoricalPolicy(spaces, features, scale_heads(weights))


def build_actor(spaces, features, rng):
    return ActorPolicy(spaces, features, scale_heads(init_actor_critic(rng, spaces, (16, 16), 1)))


def build_mixture_actor(spaces, features, rng):
    weights, size = init_embedding(rng, spaces.observation, False, BUILT_IN)
    weights |= init_mixture_actor(rng, size, (16, 16), spaces.action.leaves[0].size, 3, 0.1, BUILT_IN)
    if not spaces.observation.has_images:
        weights["whitening"] = layers.init(rng, size, size)
    return MixtureActorPolicy(spaces, features, weights)


def build_stepwise_actor(spaces, features, rng):
    input_size = sum(map(get_encoded_size, spaces.observation.leaves))
    output_size, _ = get_distribution_type(spaces.action).get_sizes(spaces.action)
    actors = [
        (features, scale_heads(init_network(rng, input_size, (8,), output_size))) for _ in range(HORIZON)
    ]
    return StepwiseActorPolicy(spaces, tuple(actors))


def get_oracle_builder(name):
    def build(spaces, features, rng):
        oracle = build_oracle(spaces, features, OracleConfig(name, hidden=8, gradient_steps=2))

        def fit_function(row_count):
            inputs = oracle.encode(sample_observations(spaces, row_count, rng))
            actions = rng.integers(spaces.action.count, size=row_count)
            data = Regression(inputs, actions, rng.random(row_count), np.full(row_count, 1 / row_count))
            return QFunction(oracle.fit(data, None, rng), -1.0, 4.0)

        return StepwiseQPolicy(spaces, oracle, (fit_function(300), None, *map(fit_function, (64, 200, 400))))

    return build


CASES = {
    "discrete": (build_q_network, VECTOR, SHIFTED),
    "multi-discrete": (build_q_network, gym.Discrete(40, start=3), MULTI_DISCRETE),
    "multi-binary": (build_q_network, FINITE, gym.MultiBinary(3)),
    "categorical": (build_categorical, NESTED, SHIFTED),
    "dict": (build_q_network, NESTED, SHIFTED),
    "image": (build_q_network, IMAGE, gym.Discrete(6)),
    "frames": (build_q_network, gym.Box(0, 255, (2, 12, 11, 3), np.uint8), gym.Discrete(6)),
    "continuous": (build_actor, VECTOR, TORQUES),
    "continuous-dict": (build_actor, NESTED, gym.Box(-1, 3, (2, 2), np.float64)),
    "continuous-image": (build_actor, gym.Box(0, 255, (20, 20), np.uint8), gym.Box(-1, 1, ())),
    "float16": (build_actor, gym.Box(-5, 5, (3,), np.float16), gym.Box(-1, 1, (2,), np.float16)),
    "integer": (build_actor, gym.Box(0, 1, (6,), bool), gym.Box(0, 200, (2,), np.uint8)),
    "mixture": (build_mixture_actor, VECTOR, TORQUES),
    "mixture-dict": (build_mixture_actor, gym.Dict(image=IMAGE, vector=VECTOR), TORQUES),
    "stepwise-discrete": (build_stepwise_actor, NESTED, SHIFTED),
    "stepwise-multi-discrete": (build_stepwise_actor, VECTOR, MULTI_DISCRETE),
    "stepwise-continuous": (build_stepwise_actor, VECTOR, TORQUES),
    "tabular": (get_oracle_builder("tabular"), FINITE, SHIFTED),
    "linear": (get_oracle_builder("linear"), VECTOR, MULTI_DISCRETE),
    "latent": (get_oracle_builder("latent"), VECTOR, SHIFTED),
    "mlp": (get_oracle_builder("mlp"), VECTOR, SHIFTED),
}

WITHOUT_HYBRIDRL = """
import pathlib, sys
sys.modules.update(hybridrl=None, jax=None, gymnasium=None, onnx=None)  # Importing any of them now fails.
import numpy, onnxruntime
onnxruntime.set_default_logger_severity(3)
for model in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    inputs = dict(numpy.load(model.with_suffix(".npz")))
    (actions,) = onnxruntime.InferenceSession(str(model)).run(["action"], inputs)
    numpy.save(model.with_suffix(".npy"), actions)
"""


def sample_observations(spaces, row_count, rng):
    return {part.name: sample_values(part, row_count, rng) for part in spaces.observation.leaves}


def make_policy(build, observation_space, action_space):
    spaces, rng = describe_spaces(observation_space, action_space), np.random.default_rng(1)
    # Statistics of few rows, so that other observations are outliers and get compressed.
    return SavedPolicy(
        build(spaces, Features.fit(spaces.observation, sample_observations(spaces, 8, rng)), rng)
    )


def write_case(name, directory):
    """Export a policy, save inputs for it, and return the actions that `act` gives for them."""
    policy, rng = make_policy(*CASES[name]), np.random.default_rng(2)
    hybridrl.export(policy, onnx=directory / f"{name}.onnx")
    parts = sample_observations(policy.spaces, ROW_COUNT, rng)
    extras = {"step": rng.integers(HORIZON + 2, size=ROW_COUNT)} if "stepwise" in policy.model.kind else {}
    if policy.spaces.action.is_discrete:
        extras["mask"] = rng.random((ROW_COUNT, policy.spaces.action.count)) < 0.6
    inputs = {f"observation.{key}".strip("."): values for key, values in parts.items()}
    np.savez(directory / f"{name}.npz", **inputs, **extras)
    join = policy.spaces.observation.join
    return np.array([policy.act(join(select(parts, row)), **select(extras, row)) for row in range(ROW_COUNT)])


def create_session(run, directory):
    return onnxruntime.InferenceSession(hybridrl.export(run, onnx=directory / "policy.onnx"))


@pytest.fixture(scope="module")
def exported_cases(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    expected = {name: write_case(name, directory) for name in CASES}
    subprocess.run([sys.executable, "-I", "-c", WITHOUT_HYBRIDRL, directory], check=True)
    return directory, expected


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_alone_gives_the_actions_of_act(exported_cases, name):
    directory, expected = exported_cases[0], exported_cases[1][name]
    actions, space = np.load(directory / f"{name}.npy"), CASES[name][2]
    assert len(np.unique(expected, axis=0)) > 2
    assert (actions.dtype, actions.shape) == (space.dtype, (ROW_COUNT, *space.shape))
    assert all(np.asarray(action) in space for action in actions)
    if actions.dtype.kind == "f":
        assert actions == pytest.approx(expected, abs=1e-3 if name == "float16" else 2e-4)
    else:
        assert np.array_equal(actions, expected)
    model = onnx.load(directory / f"{name}.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (7, 13)


def test_every_kind_of_policy_is_covered():
    assert {hybridrl.load_policy(directory).model.kind for directory in RELEASED_RUNS.iterdir()} == set(
        BUILT_IN_KINDS
    )


@pytest.mark.slow
@pytest.mark.parametrize("directory", STATELESS_RELEASED_RUNS, ids=lambda directory: directory.name)
def test_a_released_run_needs_only_its_observations(directory, tmp_path):
    session, policy = create_session(directory, tmp_path), hybridrl.load_policy(directory)
    for row_count in (1, 7):
        parts = sample_observations(policy.spaces, row_count, np.random.default_rng(row_count))
        inputs = dict(zip((node.name for node in session.get_inputs()), parts.values(), strict=True))
        expected = [
            policy.act(policy.spaces.observation.join(select(parts, row))) for row in range(row_count)
        ]
        assert session.run(None, inputs)[0] == pytest.approx(np.array(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "optional"), [("continuous", set()), ("discrete", {"mask"}), ("latent", {"mask", "step"})]
)
def test_mask_and_step_exist_only_where_they_matter(name, optional, tmp_path):
    session = create_session(make_policy(*CASES[name]), tmp_path)
    assert [(node.name, node.shape) for node in session.get_inputs()] == [("observation", ["batch", 4])]
    assert {node.name for node in session.get_overridable_initializers()} == optional


@pytest.mark.parametrize("name", ["linear", "latent"])
@pytest.mark.parametrize("horizon", [1, 2])
def test_a_policy_that_was_never_fitted_returns_an_action_for_every_row(name, horizon, tmp_path):
    policy = SavedPolicy(replace(make_policy(*CASES[name]).model, functions=(None,) * horizon))
    (actions,) = create_session(policy, tmp_path).run(None, {"observation": np.ones((3, 4), np.float32)})
    assert np.array_equal(actions, [policy.act(np.ones(4))] * 3)


def test_a_new_layer_is_exported_with_no_new_code(tmp_path, monkeypatch):
    policy, observations = make_policy(*CASES["continuous"]), np.float32([[1, -2, 3, 4]])
    before = policy.act(observations[0])
    monkeypatch.setattr(layers, "relu", lambda x: x / (1 + np.exp(-x)) - x.mean(-1, keepdims=True))
    (actions,) = create_session(policy, tmp_path).run(None, {"observation": observations})
    assert actions[0] == pytest.approx(policy.act(observations[0]), abs=1e-4)
    assert actions[0] != pytest.approx(before, abs=1e-2)


@pytest.mark.parametrize("layer", [np.arctan, np.sort, np.asarray, lambda x: x if x.max() > 0 else -x])
def test_a_layer_that_cannot_be_traced_is_rejected(layer, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "relu", layer)
    with pytest.raises(hybridrl.InputError, match="cannot be exported"):
        hybridrl.export(make_policy(*CASES["discrete"]), onnx=tmp_path / "policy.onnx")


@pytest.mark.parametrize("name", ["discrete", "continuous", "stepwise-discrete"])
def test_a_wrong_graph_is_not_written(name, tmp_path, monkeypatch):
    monkeypatch.setitem(tracing._UFUNCS, "greater", "Less")
    with pytest.raises(hybridrl.RunError, match="different actions"):
        hybridrl.export(make_policy(*CASES[name]), onnx=tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_scikit_learn_regressors_are_rejected(tmp_path):
    with pytest.raises(hybridrl.InputError, match="scikit-learn"):
        hybridrl.export(
            make_policy(get_oracle_builder("trees"), VECTOR, gym.Discrete(1)), onnx=tmp_path / "policy.onnx"
        )


def test_a_stateful_model_carries_its_state_and_restarts_rows_at_step_zero(tmp_path):
    session = create_session(SavedPolicy(FilterPolicy()), tmp_path)
    assert [node.name for node in session.get_inputs()] == [
        "observation",
        "step",
        "state.filtered",
        "state.count",
    ]
    assert [node.name for node in session.get_outputs()] == [
        "action",
        "next_state.filtered",
        "next_state.count",
    ]
    observations = np.random.default_rng(0).normal(size=(40, 2, 4)).astype(np.float32)
    filtered, count, actions = np.full((2, 4), np.nan, np.float32), np.full(2, 7), []
    for step, batch in enumerate(observations):
        inputs = {"observation": batch, "step": np.array([step, step % 25])}
        step_actions, filtered, count = session.run(
            None, inputs | {"state.filtered": filtered, "state.count": count}
        )
        actions.append(step_actions)
    first_episode, second_episode = map(compute_expected_actions, np.split(observations[:, 1], [25]))
    expected = [compute_expected_actions(observations[:, 0]), first_episode + second_episode]
    assert np.transpose(actions).tolist() == expected
    with pytest.raises(ValueError, match=r"state\.filtered"):
        session.run(None, inputs)


def test_a_wrong_next_state_is_not_written(tmp_path, monkeypatch):
    class HiddenStatePolicy(FilterPolicy):
        def choose_with_state(self, policy_input, state, rng):
            return policy_input.steps * 0, state | {
                "count": np.maximum(state["count"], policy_input.steps - 20)
            }

    monkeypatch.setitem(tracing._UFUNCS, "maximum", "Min")
    with pytest.raises(hybridrl.RunError, match="different actions or states"):
        hybridrl.export(SavedPolicy(HiddenStatePolicy()), onnx=tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_stateful_policy_that_assigns_to_an_array_is_rejected(tmp_path):
    class AssigningPolicy(FilterPolicy):
        def choose_with_state(self, policy_input, state, rng):
            state["filtered"].copy()[:, 0] = 1

    with pytest.raises(hybridrl.InputError, match=r"cannot be exported.*item assignment.*test_onnx\.py"):
        hybridrl.export(SavedPolicy(AssigningPolicy()), onnx=tmp_path / "policy.onnx")


def test_a_policy_that_reads_the_step_without_a_horizon_is_not_written(tmp_path):
    class StepDependentPolicy:
        spaces = describe_spaces(VECTOR, gym.Discrete(2))

        def choose(self, policy_input, rng):
            return (policy_input.steps >= 100).astype(int)

    with pytest.raises(hybridrl.RunError, match="different actions"):
        hybridrl.export(SavedPolicy(StepDependentPolicy()), onnx=tmp_path / "policy.onnx")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "hybridrl.exports.validation")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(hybridrl.InputError, match="'onnx' extra"):
        hybridrl.export(RELEASED_RUNS / "1-rlpd", onnx=tmp_path / "policy.onnx")


def test_the_command_never_overwrites_a_file(tmp_path, capsys):
    path = tmp_path / "new" / "policy.onnx"
    assert main(["export", str(RELEASED_RUNS / "1-rlpd" / "policy.safetensors"), "--onnx", str(path)]) == 0
    written = path.read_bytes()
    assert main(["export", str(RELEASED_RUNS / "1-deep-hyq"), "--onnx", str(path)]) == 2
    assert "already exists" in capsys.readouterr().err
    assert path.read_bytes() == written
    assert list(path.parent.iterdir()) == [path]
