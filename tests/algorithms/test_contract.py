"""The contract that every learner must satisfy. A new learner needs one line in LEARNERS."""

import json
from dataclasses import dataclass
from functools import partial

import numpy as np
import probes
import pytest
from stopping import compute_run_fingerprint, interrupt_after_snapshots

import hybridrl
from hybridrl.algorithms.catalogue import LEARNERS as CATALOGUE
from hybridrl.algorithms.catalogue import get_learner_class
from hybridrl.algorithms.minibatch import GradientLearner

pytestmark = pytest.mark.slow

QUICK = {"steps": 1000, "test_episodes": 20, "check_episodes": 20}
SMALL_NETWORK = {"hidden": [32, 32], "batch_size": 32}  # For every learner of the minibatch engine.


@dataclass
class Learner:
    settings: dict
    continuous: bool = False  # Runs the probes with a Box action space.
    uses_dataset: bool = True
    offline: bool = False  # Takes no online steps by default.
    drops_dataset: bool = False  # After the first online step, whatever its offline ratio.
    observation_kinds: tuple[str, ...] = tuple(
        probes.OBSERVATION_CASES
    )  # Each kind of observation costs a compilation.

    def env(self, probe):
        return (lambda: probes.ContinuousActionWrapper(probe())) if self.continuous else probe

    def train(self, probe, data="random", out=None, **settings):
        data = hybridrl.collect(self.env(probe), steps=300) if isinstance(data, str) else data
        data = data if self.uses_dataset else None
        has_minibatches = issubclass(get_learner_class(self.settings["algo"]), GradientLearner)
        settings = QUICK | (SMALL_NETWORK if has_minibatches else {}) | self.settings | settings
        return hybridrl.train(self.env(probe), data, out=out, settings=settings)

    def get_action_index(self, policy, observation, **arguments):
        """Which of a probe's two actions the policy takes."""
        action = policy.act(observation, **arguments)
        return int(action[0] >= 50) if self.continuous else action


SHORT_ITERATIONS = {
    "round_steps": 128,
    "critic_steps": 32,
    "actor_rows": 128,
    "actor_steps": 2,
    "max_kl": 0.2,
}
SHORT_OFFLINE = {"offline_updates": 32}
OFFLINE_ONLY = {"deep-hyq": SHORT_OFFLINE} | {
    algo: {"offline_updates": 64} for algo in ("deep-hyac", "rlpd", "ddpgfd")
}
IMAGE_ONLY = ("image",)  # For a learner that shares its encoder with one that is tested on every kind.

LEARNERS = {
    "deep-hyq": Learner({"algo": "deep-hyq"}),
    "deep-hyq-prioritized": Learner(
        {"algo": "deep-hyq", "priority_exponent": 0.6}, observation_kinds=IMAGE_ONLY
    ),
    "dqn": Learner({"algo": "dqn"}, uses_dataset=False, observation_kinds=IMAGE_ONLY),
    **{
        f"hyq-{oracle}": Learner({"algo": "hyq", "oracle": oracle, "horizon": 3})
        for oracle in ("tabular", "linear", "latent", "mlp", "trees")
    },
    **{
        f"hac-{oracle}": Learner({"algo": "hac", "oracle": oracle, "horizon": 3})
        for oracle in ("tabular", "linear", "latent")
    },
    **{
        algo: Learner({"algo": algo, "oracle": "tabular", "horizon": 3, "offline_share": 0.5})
        for algo in ("pevi", "sysid", "hoovi")
    },
    "hnpg": Learner({"algo": "hnpg", "critic_fits": 2, **SHORT_ITERATIONS}),
    "hnpg-stepwise": Learner(
        {"algo": "hnpg", "horizon": 3, **SHORT_ITERATIONS},
        continuous=True,
        observation_kinds=("dict", "image"),
    ),
    "trpo": Learner({"algo": "trpo", **SHORT_ITERATIONS}, uses_dataset=False, observation_kinds=IMAGE_ONLY),
    "deep-hyac": Learner({"algo": "deep-hyac"}, continuous=True, observation_kinds=("dict",)),
    "rlpd": Learner({"algo": "rlpd"}, continuous=True, observation_kinds=("box", "image")),
    "sac": Learner(
        {"algo": "sac", "steps": 3500}, continuous=True, uses_dataset=False, observation_kinds=("box",)
    ),
    "ddpgfd": Learner({"algo": "ddpgfd"}, continuous=True, observation_kinds=("dict",)),
    "cql": Learner({"algo": "cql", **SHORT_OFFLINE}, offline=True, observation_kinds=IMAGE_ONLY),
    "cql-continuous": Learner(
        {"algo": "cql", **SHORT_OFFLINE}, continuous=True, offline=True, observation_kinds=IMAGE_ONLY
    ),
    "dqfd": Learner(
        {"algo": "dqfd", "updates_per_step": 0.25, **SHORT_OFFLINE}, observation_kinds=IMAGE_ONLY
    ),
    "finetune": Learner(
        {"algo": "finetune", **SMALL_NETWORK, **SHORT_OFFLINE, "steps": 800},
        drops_dataset=True,
        observation_kinds=IMAGE_ONLY,
    ),
    "ppo": Learner(
        {"algo": "ppo", "round_steps": 128}, uses_dataset=False, observation_kinds=("dict", "image")
    ),
    "ppo-continuous": Learner(
        {"algo": "ppo", "round_steps": 128, "batch_size": 32},
        continuous=True,
        uses_dataset=False,
        observation_kinds=IMAGE_ONLY,
    ),
    "rnd": Learner({"algo": "rnd", "round_steps": 128}, uses_dataset=False, observation_kinds=IMAGE_ONLY),
}
IMITATION = {"bc", "dagger", "irl"}  # These are covered by test_imitation_contract.py.


def parametrize_learners(predicate=lambda learner: True):
    chosen = {name: learner for name, learner in LEARNERS.items() if predicate(learner)}
    return pytest.mark.parametrize("learner", chosen.values(), ids=chosen)


offline_learners = parametrize_learners(lambda learner: learner.uses_dataset)
discrete_offline_learners = parametrize_learners(
    lambda learner: learner.uses_dataset and not learner.continuous
)


def test_every_learner_in_the_catalogue_is_under_contract():
    assert {learner.settings["algo"] for learner in LEARNERS.values()} | IMITATION == set(CATALOGUE)


@pytest.fixture(scope="module", params=LEARNERS)
def reference(request, tmp_path_factory):
    """A learner, its uninterrupted run on `delayed_reward`, and that run's directory."""
    learner, directory = LEARNERS[request.param], tmp_path_factory.mktemp("reference")
    return learner, learner.train(probes.delayed_reward, out=directory), directory


def test_the_run_directory_holds_the_summary_and_the_policy(reference):
    learner, run, directory = reference
    summary = json.loads((directory / "summary.json").read_text())
    assert summary == {"format_version": summary["format_version"]} | run.summary
    assert summary["return_ci"][0] <= summary["return_mean"] == 1 <= summary["return_ci"][1]
    assert summary["online_steps"] <= (QUICK | learner.settings)["steps"]
    assert (summary["online_steps"] == 0) == learner.offline
    loaded = hybridrl.load_policy(directory)
    assert [learner.get_action_index(loaded, state, step=state) for state in (0, 1)] == [1, 1]
    assert hybridrl.evaluate(directory, learner.env(probes.delayed_reward), episodes=5)["return_mean"] == 1


def test_the_bellman_error_is_reported_for_each_buffer_in_use(reference):
    learner, run, _ = reference
    first, last = run.metrics[0], run.metrics[-1]
    if not learner.uses_dataset:
        assert "bellman_error_offline" not in last
        return
    assert "bellman_error_online" not in first
    max_error = 0.15 if learner.continuous else 0.05  # A smooth critic cannot fit a step function exactly.
    assert ("bellman_error_offline" in last) != learner.drops_dataset
    assert ("bellman_error_online" in last) != learner.offline
    assert all(0 <= error < max_error for name, error in last.items() if name.startswith("bellman_error"))


def test_a_second_run_with_the_same_seed_is_identical_even_if_interrupted(reference, tmp_path, monkeypatch):
    learner, run, _ = reference
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        # Each iteration and evaluation takes a snapshot. This one follows the warm-up and precedes the end.
        interrupt_after_snapshots(patch, run.metrics[-1]["rounds"] + len(run.metrics) - 3)
        learner.train(probes.delayed_reward, out=tmp_path)
    resumed = hybridrl.resume(tmp_path, learner.env(probes.delayed_reward))
    compared = slice(-1 if learner.settings.get("oracle") == "trees" else None)  # Its file has a timestamp.
    assert compute_run_fingerprint(resumed)[compared] == compute_run_fingerprint(run)[compared]


@parametrize_learners(lambda learner: learner.uses_dataset and not learner.drops_dataset)
def test_an_offline_ratio_of_one_is_offline_only(learner):
    settings = OFFLINE_ONLY.get(learner.settings["algo"], {})
    ratio_one = learner.train(probes.delayed_reward, offline_share=1, **settings)
    offline = learner.train(probes.delayed_reward, steps=0, **settings)
    assert ratio_one.summary["online_steps"] == offline.summary["online_steps"] == 0
    assert ratio_one.metrics[-1]["bellman_error_offline"] == offline.metrics[-1]["bellman_error_offline"]


@parametrize_learners(lambda learner: learner.uses_dataset and not learner.offline)
def test_an_offline_ratio_of_zero_is_online_only(learner):
    no_share = learner.train(probes.delayed_reward, offline_share=0)
    online = learner.train(probes.delayed_reward, None)
    assert no_share.metrics[-1]["bellman_error_online"] == online.metrics[-1]["bellman_error_online"]
    assert "bellman_error_offline" not in no_share.metrics[-1]
    assert online.summary["return_mean"] == 1


@parametrize_learners()
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_rewards_of_any_scale(learner, scale):
    assert learner.train(partial(probes.delayed_reward, scale)).summary["return_mean"] == pytest.approx(scale)


@parametrize_learners()
@pytest.mark.parametrize(
    ("probe", "best"), [(probes.costs_only, -2), (probes.true_ending, 1.5), (probes.shifted_actions, 1)]
)
def test_probes_are_solved(learner, probe, best):
    assert learner.train(probe).summary["return_mean"] == best


@offline_learners
def test_a_time_limit_bootstraps(learner):
    dataset = hybridrl.collect(learner.env(probes.time_limit), steps=300).transitions()
    # Episodes are truncated in state 1. Recording it at step 1 too gives a finite-horizon learner its value.
    steps = dataset.observations * (np.arange(300) % 2)
    tuples = {
        name: values for name, values in vars(dataset).items() if values is not None and name != "episode_ids"
    }
    # Offline, and evaluated without the time limit: truncated transitions are the only data on that action.
    settings = OFFLINE_ONLY.get(learner.settings["algo"], {})
    run = learner.train(lambda: probes.time_limit().env, tuples | {"steps": steps}, steps=0, **settings)
    assert learner.get_action_index(run.policy, 0) == 1


@discrete_offline_learners
def test_masks_apply_in_the_target_and_when_acting(learner):
    # The dataset includes the reward of 10, so only its masks can exclude that action from the target.
    rows = vars(hybridrl.collect(partial(probes.masked, None), steps=300).transitions())
    masks = np.array([[True, True], [True, False]])
    dataset = {name: rows[name] for name in ("observations", "actions", "rewards", "next_observations")}
    dataset |= {"terminations": rows["terminations"], "steps": rows["steps"]}
    dataset |= {
        "action_masks": np.ones((300, 2), bool),
        "next_action_masks": masks[rows["next_observations"]],
    }
    shuffled = np.random.default_rng(0).permutation(300)
    policy = learner.train(probes.masked, {name: values[shuffled] for name, values in dataset.items()}).policy
    assert policy.act(0) == 0
    assert (policy.act(1, step=1), policy.act(1, step=1, mask=[1, 0])) == (1, 0)


@parametrize_learners(lambda learner: not learner.continuous and not learner.offline)
def test_a_dataset_without_masks_trains_on_an_environment_with_them(learner):
    rows = vars(hybridrl.collect(probes.masked, steps=300).transitions())
    dataset = {name: values for name, values in rows.items() if "masks" not in name}
    assert learner.train(probes.masked, dataset).summary["return_mean"] == 1


@pytest.mark.parametrize(
    ("learner", "kind"),
    [
        pytest.param(case, kind, id=f"{name}-{kind}")
        for name, case in LEARNERS.items()
        for kind in case.observation_kinds
    ],
)
@pytest.mark.unoptimized
def test_every_kind_of_observation(learner, kind, tmp_path):
    probe = partial(probes.cue, kind)
    if learner.settings.get("oracle") == "tabular" and kind in ("box", "dict", "image", "channels-first"):
        with pytest.raises(hybridrl.InputError, match="tabular"):
            learner.train(probe)
        return
    is_costly = learner.settings["algo"] in OFFLINE_ONLY and kind in ("image", "channels-first")
    settings = (
        {"offline_updates": 128} if is_costly else {}
    )  # Training goes on until the target is confirmed.
    learner.train(probe, out=tmp_path, target_return=0.75, steps=4000, **settings)
    policy = hybridrl.load_policy(tmp_path)
    assert [
        learner.get_action_index(policy, observation) for observation in probes.OBSERVATION_CASES[kind][1]
    ] == [0, 1]


@pytest.mark.parametrize("algo", ["deep-hyq", "hyq", "dqfd"])
def test_discrete_learners_reject_continuous_actions(algo):
    with pytest.raises(hybridrl.InputError, match="Discrete action space"):
        hybridrl.train("Pendulum-v1", algo=algo)
