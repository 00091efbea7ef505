"""Run a learner on a known system with the library's training loop, and record each iteration's policy."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hybridrl.algorithms.learner import Learner, Metrics, TaskSpec
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Collector, Policy, PolicyInput
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.data.dataset import Dataset
from hybridrl.runs.training.loop import learn
from hybridrl.theory import datasets, validation
from hybridrl.theory.env_runner import ModelEnvRunner, System
from hybridrl.theory.environment import enumerate_policy_inputs
from hybridrl.theory.mdp import MDP, greedy, sample_categorical
from hybridrl.theory.validation import Seed

BALANCED = OfflineRatioSchedule(0.5)


@dataclass(frozen=True)
class Trace:
    """The iterates of a method. Entry t follows t online iterations, so an offline method has only entry 0.

    Args:
        policies: The policies, of shape (rounds + 1, H, S, A).
        functions: The action-value function of each policy, in the same shape, or None if the method has
            none.
        steps: The cumulative number of online steps at each entry.
        calls: The total number of regressions solved, or of candidates examined.
    """

    policies: np.ndarray = field(repr=False)
    functions: np.ndarray | None = field(repr=False)
    steps: np.ndarray = field(repr=False)
    calls: int

    @property
    def policy(self) -> np.ndarray:
        """The last policy, of shape (H, S, A)."""
        return self.policies[-1]


class Iterate(NamedTuple):
    """The state of an `ExactLearner`."""

    policy: np.ndarray
    function: np.ndarray | None = None
    calls: int = 0
    replay_cursor: int = 0  # The replay buffer's insert count at the last update.
    memory: Any = None  # Specific to the learner.

    def get_new_transitions(self, sources: MixedBuffer) -> Transitions:
        return sources.replay.table.take(sources.replay.get_rows_since(self.replay_cursor))


@dataclass(frozen=True)
class TablePolicy:
    probabilities: np.ndarray

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        return sample_categorical(
            self.probabilities, [policy_input.steps, policy_input.observations[""]], rng
        )


class ExactLearner(Learner[Iterate]):
    """A learner whose policy is an array π_h(a | s). It is recorded in a `Trace` and never saved."""

    _collector: Collector  # Set by a subclass's constructor.

    @property
    def collector(self) -> Collector:
        return self._collector

    def policy(self, state: Iterate) -> Any:
        return TablePolicy(state.policy)

    def behaviour(self, state: Iterate) -> Policy:
        return TablePolicy(state.policy)

    def metrics(self, state: Iterate) -> Metrics:
        return {"updates": state.calls}


def create_task_spec(system: System) -> TaskSpec:
    return TaskSpec(system.spaces, system.horizon, None)


def run_learner[State](
    learner: Learner[State],
    system: System,
    dataset: Dataset | None,
    rounds: int,
    iteration_steps: int,
    seed: Seed,
    schedule: OfflineRatioSchedule = BALANCED,
    resets: np.ndarray | None = None,
) -> Iterator[tuple[State, int]]:
    """Yield the state and the cumulative online steps after 0, 1, … `rounds` iterations.

    Args:
        learner: The learner to train.
        system: The generative model that serves as the environment.
        dataset: The offline dataset, if any.
        rounds: The number of online iterations.
        iteration_steps: An upper bound on the online steps of one iteration.
        seed: An integer seed or a NumPy generator.
        schedule: The weight of the offline dataset in each update.
        resets: The reset distribution μ, of shape (H, S), for `ResetCollector`.
    """
    datasets.validate_transition_count(
        steps := validation.validate_integer("rounds", rounds, 0) * iteration_steps
    )
    offline = None if dataset is None else OfflineBuffer(dataset.table)
    sources = MixedBuffer(offline, ReplayBuffer(system.spaces, 2 * steps + 1), schedule)
    if not (rounds or sources.get_ratios()):
        raise InputError("There is nothing to learn from: rounds=0 requires 'log' and offline_share > 0.")
    learning_rng, system_rng = validation.create_rng(seed).spawn(2)
    runner, initial_state = ModelEnvRunner(system, system_rng, resets), learner.init(sources, learning_rng)
    states = learn(learner, initial_state, sources, runner, steps, learning_rng)
    if not sources.get_ratios():  # With offline data, the loop's first iteration has no online steps.
        states = itertools.chain([initial_state], states)
    return ((state, runner.steps_taken) for state in itertools.islice(states, rounds + 1))


def record_trace(
    learner: Learner,
    mdp: MDP,
    dataset: Dataset | None,
    rounds: int,
    iteration_steps: int,
    seed: Seed,
    **options: Any,
) -> Trace:
    """Call `run_learner` and convert each state to arrays. `options` are its `schedule` and `resets`."""
    validation.validate_size(
        "The policies of all iterations", validation.validate_integer("rounds", rounds, 0) + 1, *mdp.shape
    )
    if dataset is not None:
        datasets.get_transitions(mdp, dataset)
        if learner.needs_rewards:
            datasets.validate_has_rewards(dataset)
    policy_inputs, entries = enumerate_policy_inputs(mdp), []
    for state, steps in run_learner(learner, mdp, dataset, rounds, iteration_steps, seed, **options):
        if isinstance(state, Iterate):
            entries.append((state.policy, state.function, steps))
        else:
            fitted: Any = learner.policy(state)
            f = fitted.values(policy_inputs).reshape(mdp.shape)
            entries.append((greedy(f), f, steps))
    policies, functions, step_counts = zip(*entries, strict=True)
    calls = int(learner.metrics(state)["updates"])
    return Trace(
        np.array(policies),
        None if functions[0] is None else np.array(functions),
        np.array(step_counts),
        calls,
    )
