"""Registered networks: training, resuming, loading and export, and parameters stored by tree path."""

import sys

import numpy as np
import probes
import pytest
from docs.manual import ROOT, get_snippets

import hybridrl
from hybridrl.nets import layers, network
from hybridrl.nets.features import Features
from hybridrl.nets.network import Architecture, register_network
from hybridrl.nets.storage import pack_weights, unpack_weights

pytestmark = pytest.mark.unoptimized

QUICK = {"check_episodes": 2, "test_episodes": 2, "offline_updates": 32, "batch_size": 32}


class GainLayer:
    """One layer, with a parameter that is neither a weight nor a bias."""

    def __init__(self, size=16, activation=layers.relu):
        self.size, self.activation = size, activation

    def init(self, rng, inputs):
        return layers.init(rng, inputs.shape[1], self.size), {"gain": np.ones(self.size)}

    def apply(self, params, inputs):
        outputs = self.activation(layers.layer_norm(layers.dense(params[0], inputs)))
        return params[1]["gain"] * inputs.__array_namespace__().maximum(outputs, -1e9)


class AngleEncoder(GainLayer):
    def init(self, rng, inputs):
        return super().init(rng, inputs["arm.angle"])

    def apply(self, params, inputs):
        return super().apply(params, inputs["arm.angle"])


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(network, "_registered_networks", {})


def test_parameters_of_any_name_and_depth_are_stored():
    weights = {
        "conv0:a/b": {"weight": np.ones((2, 3)), "bias": np.zeros(3), "gain": np.full(3, 2.0)},
        "block": {"x/%": {"weight": np.arange(4.0)}},
        "temperature": np.float32(0.5),
    }
    features = Features({"a/b": np.zeros(2)}, {"a/b": np.ones(2)})
    np.testing.assert_equal(unpack_weights(pack_weights(features, weights)), (features, weights))
    with pytest.raises(TypeError, match=r"\('blocks',\) has a list"):
        pack_weights(features, {"blocks": [np.ones(1)]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "is_continuous"),
    [
        (QUICK | {"algo": "deep-hyq"}, False),
        (QUICK | {"algo": "cql", "offline_share": 0.5, "offline_updates": 640}, True),
        (QUICK | {"algo": "bc", "offline_updates": 8}, True),
        (
            {"algo": "ppo", "round_steps": 128, "batch_size": 32, "check_episodes": 2, "test_episodes": 2},
            False,
        ),
    ],
    ids=["q-network", "actor-critic", "bc", "ppo"],
)
def test_a_registered_torso_and_encoder_train_load_and_export(settings, is_continuous, tmp_path):
    def make_env():
        return probes.ContinuousActionWrapper(probes.cue("dict")) if is_continuous else probes.cue("dict")

    def expert(observation):
        action = int(observation["arm"]["angle"][0] > 0)
        return np.float32([25 + 50 * action]) if is_continuous else action

    register_network("torso", GainLayer())
    register_network("angle", AngleEncoder(8))
    dataset = hybridrl.collect(make_env, expert if settings["algo"] == "bc" else "random", steps=200)
    settings = settings | {"network": "torso", "encoder": "angle", "steps": 600}
    run = hybridrl.train(make_env, dataset, out=tmp_path / "run", settings=settings)
    policy = hybridrl.load_policy(tmp_path / "run")
    actions = [policy.act(observation) for observation in probes.OBSERVATION_CASES["dict"][1]]
    assert [int(action[0] >= 50) if is_continuous else action for action in actions] == [0, 1]
    np.testing.assert_equal(policy.model.export(), run.policy.model.export())
    assert (policy.model.weights["encoder"]["[1]['gain']"] != 1).all()
    assert hybridrl.export(policy, onnx=tmp_path / "policy.onnx").exists()  # Export verifies the actions.


@pytest.fixture
def train_briefly(tmp_path):
    dataset = hybridrl.collect(probes.delayed_reward, steps=100)

    def train(name, steps, directory="run"):
        settings = QUICK | {"network": name}
        return hybridrl.train(
            probes.delayed_reward, dataset, steps=steps, out=tmp_path / directory, settings=settings
        )

    return train


@pytest.mark.slow
def test_resuming_and_loading_need_the_same_registration(train_briefly, tmp_path):
    register_network("torso", GainLayer())
    uninterrupted = train_briefly("torso", 128, "uninterrupted")
    train_briefly("torso", 64)
    registrations = dict(network._registered_networks)
    for message in ("Unknown network 'torso'. Import .*HYBRIDRL_PLUGINS", r"'torso' does not match.*\(4,\)"):
        network._registered_networks.clear()
        if "match" in message:
            register_network("torso", GainLayer(4))
        with pytest.raises(hybridrl.InputError, match=message):
            hybridrl.load_policy(tmp_path / "run")
        with pytest.raises(hybridrl.InputError, match=message):
            hybridrl.resume(tmp_path / "run", probes.delayed_reward, steps=128)
    network._registered_networks.update(registrations)
    resumed = hybridrl.resume(tmp_path / "run", probes.delayed_reward, steps=128)
    assert resumed.summary["learner"] == uninterrupted.summary["learner"]


@pytest.mark.slow
def test_registering_a_name_again_trains_the_new_network(train_briefly):
    errors = []
    for index, activation in enumerate([layers.relu, abs]):
        register_network("torso", GainLayer(activation=activation))
        errors.append(train_briefly("torso", 32, str(index)).metrics[0]["bellman_error_offline"])
    assert errors[0] != errors[1]


@pytest.mark.slow
def test_export_of_a_jax_network_is_rejected(train_briefly, tmp_path, monkeypatch):
    (code,) = [
        code for *_, code in get_snippets(ROOT / "docs" / "networks.md") if code.startswith("# equinox_mlp")
    ]
    (tmp_path / "equinox_mlp.py").write_text(code, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HYBRIDRL_PLUGINS", "equinox_mlp")
    try:
        run = train_briefly("equinox-mlp", 32)
    finally:
        sys.modules.pop("equinox_mlp", None)
    with pytest.raises(hybridrl.InputError, match="cannot be exported"):
        hybridrl.export(run, onnx=tmp_path / "policy.onnx")
    assert not (tmp_path / "policy.onnx").exists()


@pytest.mark.parametrize(
    ("name", "candidate", "message"),
    [("My Net", GainLayer(), "lower-case"), ("net", GainLayer, "an instance"), ("net", {}, "init and apply")],
)
def test_an_invalid_registration_is_rejected(name, candidate, message):
    with pytest.raises(hybridrl.InputError, match=message):
        register_network(name, candidate)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("init", {"order": np.arange(3)}, r"\['order'\] has dtype int"),
        ("apply", np.zeros(2), r"shape \(2,\)"),
    ],
)
def test_an_invalid_network_is_rejected(method, result, message):
    candidate = GainLayer()
    setattr(candidate, method, lambda *arguments: result)
    register_network("net", candidate)
    with pytest.raises(hybridrl.InputError, match=message):
        Architecture("net").init_torso(np.random.default_rng(0), 3, ())
