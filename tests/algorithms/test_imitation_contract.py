"""The contract that every imitation learner must satisfy. These datasets have no rewards."""

import itertools
import json
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import probes
import pytest
from gymnasium.spaces import flatten
from stopping import compute_run_fingerprint, interrupt_after_snapshots

import hybridrl
from hybridrl.algorithms.catalogue import get_learner_class

pytestmark = pytest.mark.slow

QUICK = {"test_episodes": 10, "check_episodes": 4}


def collect_demonstrations(env, expert, without=("rewards",)):
    rows = vars(hybridrl.collect(env, expert, steps=100).transitions())
    return {name: values for name, values in rows.items() if values is not None and name not in without}


@dataclass
class Imitator:
    algo: str
    settings: dict = field(default_factory=dict)
    continuous: bool = False  # Runs the probes with a Box action space.
    uses_dataset: bool = True

    def env(self, probe):
        return (lambda: probes.ContinuousActionWrapper(probe())) if self.continuous else probe

    def expert(self, probe, choose):
        """`choose` gives the expert's action, counted from the probe's first."""
        first = probe().action_space.start

        def expert(observation):
            action_index = choose(observation)
            return np.float32([25 + 50 * action_index]) if self.continuous else first + action_index

        return expert

    def train(self, probe, choose, out=None, without=("rewards",), **settings):
        expert = self.expert(probe, choose)
        return hybridrl.train(
            self.env(probe),
            collect_demonstrations(self.env(probe), expert, without) if self.uses_dataset else None,
            algo=self.algo,
            expert=expert if get_learner_class(self.algo).needs_expert else None,
            out=out,
            settings=QUICK | self.settings | settings,
        )

    def get_action_index(self, policy, observation):
        action = policy.act(observation)
        return int(action[0] >= 50) if self.continuous else action


FEW = {"offline_updates": 32}
CLONING = FEW | {"steps": 300}
IMITATORS = {
    "bc": Imitator("bc", CLONING),
    "bc-continuous": Imitator("bc", CLONING, continuous=True),
    "dagger": Imitator("dagger", CLONING),
    "dagger-continuous-no-log": Imitator("dagger", CLONING, continuous=True, uses_dataset=False),
    "irl-exact": Imitator("irl", {"steps": 300}),
    "irl": Imitator("irl", {"steps": 300, "exact": False}),
    "irl-continuous": Imitator("irl", {"steps": 600}, continuous=True),
}


def parametrize_imitators(predicate=lambda imitator: True):
    chosen = {name: imitator for name, imitator in IMITATORS.items() if predicate(imitator)}
    return pytest.mark.parametrize("imitator", chosen.values(), ids=chosen)


@parametrize_imitators()
def test_the_run_directory_holds_the_result_and_the_policy(imitator, tmp_path):
    run = imitator.train(probes.delayed_reward, lambda state: 1, tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary == {"format_version": summary["format_version"]} | run.summary
    assert summary["return_mean"] == 1
    assert not any("reward" in problem for problem in summary["problems"])
    assert (summary["online_steps"] == 0) == (imitator.algo == "bc")
    assert [imitator.get_action_index(hybridrl.load_policy(tmp_path), state) for state in (0, 1)] == [1, 1]
    assert hybridrl.evaluate(tmp_path, imitator.env(probes.delayed_reward))["return_mean"] == 1


@parametrize_imitators()
def test_the_expert_is_followed_even_where_it_earns_less(imitator):
    run = imitator.train(probes.delayed_reward, lambda state: 1 - state, without=())
    assert run.metrics[-1]["return_mean"] == 0


@parametrize_imitators()
def test_a_second_run_with_the_same_seed_is_identical_even_if_interrupted(imitator, tmp_path, monkeypatch):
    task = probes.delayed_reward, lambda state: 1
    train = partial(
        imitator.train, *task, **{"round_steps": 80} if imitator is IMITATORS["irl-exact"] else {}
    )
    complete = train(tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_snapshots(patch, complete.metrics[-1]["rounds"] - 1)
        train(tmp_path / "stopped")
    expert = imitator.expert(*task) if imitator.algo == "dagger" else None
    resumed = hybridrl.resume(tmp_path / "stopped", imitator.env(probes.delayed_reward), expert=expert)
    assert compute_run_fingerprint(resumed) == compute_run_fingerprint(complete)
    rewards = [file.read_bytes() for file in tmp_path.glob("*/reward.safetensors")]
    assert rewards == (rewards[:1] * 2 if imitator.algo == "irl" else [])


def test_only_inspect_says_that_rewards_are_missing():
    dataset = collect_demonstrations(probes.delayed_reward, lambda state: 1)
    assert hybridrl.inspect(dataset).problems[0].startswith("There are no rewards. ")
    with_rewards = collect_demonstrations(probes.delayed_reward, lambda state: 1, without=())
    assert hybridrl.inspect([with_rewards, dataset]).problems[0].startswith("There are no rewards in ")
    assert not any("no rewards" in problem for problem in hybridrl.inspect(with_rewards).problems)
    run = hybridrl.train(
        probes.delayed_reward, dataset, reward=lambda *step: 1, steps=0, settings=QUICK | FEW
    )
    assert not any("no rewards" in problem for problem in run.summary["problems"])


@parametrize_imitators()
def test_shifted_actions(imitator):
    assert imitator.train(probes.shifted_actions, lambda state: 1 - state).summary["return_mean"] == 1


@parametrize_imitators(lambda imitator: not imitator.continuous)
@pytest.mark.parametrize("without", [(), ("action_masks", "next_action_masks")])
def test_masks_hold_whether_or_not_the_dataset_has_them(imitator, without):
    probe = partial(probes.Scripted, [[(0, None), (0, 1)], [(1, None), (9, None)]], masks=((1, 1), (1, 0)))
    run = imitator.train(probe, lambda state: 1 - state, without=("rewards", *without))
    assert run.summary["return_mean"] == 1  # The probe itself rejects a masked action.


# Each pair compiles a program, so the learners that share an encoder run only on the hardest kinds.
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *itertools.product(["bc"], probes.OBSERVATION_CASES),
        *itertools.product(["dagger", "irl"], ["dict", "image"]),
        ("bc-continuous", "image"),
        ("irl-exact", "discrete"),
    ],
)
@pytest.mark.unoptimized
def test_every_kind_of_observation(name, kind, tmp_path):
    imitator, (space, cues) = IMITATORS[name], probes.OBSERVATION_CASES[kind]
    small = {} if name == "irl-exact" else {"hidden": [16], "batch_size": 16}

    def choose(observation):
        return int(np.array_equal(flatten(space, observation), flatten(space, cues[1])))

    imitator.train(partial(probes.cue, kind), choose, tmp_path, target_return=0.6, **small)
    assert [imitator.get_action_index(hybridrl.load_policy(tmp_path), cue) for cue in cues] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algo": "bc", "data": None}, "requires data"),
        ({"algo": "bc", "offline_share": 0.5}, "offline_share=0.5"),
        ({"algo": "bc", "settings": {"best_share": 0.5}}, "episodes and rewards"),
        ({"algo": "bc", "settings": {"best_share": 0}}, "best_share"),
        ({"algo": "bc", "expert": "random"}, "takes no --expert"),
        ({"algo": "dagger"}, "needs an --expert"),
        ({"algo": "dagger", "expert": lambda state: 7}, "returned 7"),
        ({"algo": "dagger", "expert": "random", "save_experience": "labels.npz"}, "labels"),
        ({"algo": "irl", "data": None}, "needs demonstrations"),
        ({"algo": "irl", "offline_share": 0, "settings": {"exact": False}}, "needs demonstrations"),
        ({"algo": "irl", "steps": 0, "settings": {"exact": False}}, "needs online steps"),
        ({"algo": "irl", "settings": {"discount": 1}}, "discount"),
        ({"algo": "irl", "settings": {"exact": False, "final_offline_share": 0}}, "both sources"),
        ({"algo": "irl", "settings": {"exact": False, "reward_power": 0.5}}, "no reward_power"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    dataset = collect_demonstrations(probes.delayed_reward, lambda state: 1)
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.train(probes.delayed_reward, **{"data": dataset} | arguments)
