"""The same learners for a robot or a live service, in a loop that the user drives."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import gymnasium
import numpy as np

from hybridrl.acting.collectors import StepCollector
from hybridrl.core.errors import DivergenceError, InputError, RunError
from hybridrl.core.protocols import PolicyInput, PolicyState, create_policy_state, select_actions
from hybridrl.core.spaces import ObservationDict
from hybridrl.core.transitions import Transitions
from hybridrl.data.loading import Categories, load_with_spaces, merge_reading_options
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.runs.evaluation.evaluator import DEFAULT_INTERVAL
from hybridrl.runs.storage.saved_policy import SavedPolicy, build_policy_input
from hybridrl.runs.training.callbacks import Callback, StopTraining
from hybridrl.runs.training.external_trainer import NO_BUDGET, ExternalTrainer
from hybridrl.runs.training.metadata import RunMetadata
from hybridrl.runs.training.offline_data import OfflineData, describe_data_sources
from hybridrl.runs.training.plan import EnvInfo, gather_settings, make_plan
from hybridrl.runs.training.results import Run
from hybridrl.runs.training.reward_function import open_reward
from hybridrl.runs.training.run_context import RunContext
from hybridrl.runs.training.saved_run import SavedRun

Reward = str | Callable[[Any, Any, Any], float] | None


class Agent:
    """Call `act` for an action, `observe` with the transition, and `update` when there is time to learn.

    It has learned from `data` by the time it is built. Close it, or use it in a `with` block, to save the
    last steps.

    Args:
        observation_space: The Gymnasium space of observations.
        action_space: The Gymnasium space of actions.
        data: The offline dataset, as anything that `load_dataset` takes.
        out: A new directory for the run and its checkpoints.
        algo: As in `train`.
        oracle: As in `train`.
        horizon: As in `train`.
        time_limit: The limit on an episode's steps, if there is one.
        offline_share: As in `train`.
        seed: As in `train`.
        columns: As in `train`.
        category: As in `train`.
        drop_invalid_rows: As in `train`.
        encoding: As in `train`.
        reward: As in `train`.
        config: As in `train`.
        settings: As in `train`.
        callbacks: Instances of `Callback`. If one raises `StopTraining`, so does the next `update`, and a
            `with` block then ends normally.
    """

    def __init__(
        self,
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        data: Any = None,
        *,
        out: str | os.PathLike[str] | None = None,
        algo: str | None = None,
        oracle: Any = None,
        horizon: int | None = None,
        time_limit: int | None = None,
        offline_share: float | None = None,
        seed: int | None = None,
        columns: Mapping[str, Any] | None = None,
        category: Categories | None = None,
        drop_invalid_rows: bool = False,
        encoding: str | None = None,
        reward: Reward = None,
        config: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] = (),
    ):
        named = {"algo": algo, "oracle": oracle, "horizon": horizon, "offline_share": offline_share}
        settings = gather_settings(config, settings, named | {"seed": seed})
        context = RunContext(out, callbacks)
        if time_limit is not None and not (isinstance(time_limit, int | np.integer) and time_limit > 0):
            raise InputError(f"time_limit must be a whole number from 1, not {time_limit!r}.")
        task = EnvInfo(describe_spaces(observation_space, action_space), None, time_limit, {})
        offline_data = record = None
        if data is not None:
            columns = merge_reading_options(columns, category, drop_invalid_rows, encoding)
            limits = replace(task.limits, has_environment=time_limit is not None)
            dataset = load_with_spaces(data, task.spaces, limits, columns)
            offline_data, record = (
                OfflineData.from_dataset(dataset),
                describe_data_sources(dataset, data, columns) if out else None,
            )
            task = task._replace(stack_axes=offline_data.stack_axes)
        reward_function = None if reward is None else open_reward(reward, task.spaces)
        plan = make_plan(settings | NO_BUDGET, task, offline_data, reward_function, None)
        if plan.run.share_steps == NO_BUDGET["steps"]:
            raise InputError("An agent has no budget of steps, so final_offline_share needs share_steps.")
        trainer = ExternalTrainer(
            plan, RunMetadata.create(plan, "agent", data=record, reward=reward), context
        )
        with _exit_on_error(context):
            trainer.start()
            for problem in () if data is None else dataset.problems:
                trainer.session.add_warning(problem)
            self._attach(trainer)

    @classmethod
    def resume(
        cls,
        run: str | os.PathLike[str] | Run,
        *,
        out: str | os.PathLike[str] | None = None,
        data: Any = None,
        reward: Reward = None,
        settings: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> Self:
        """Continue any saved run, with its learner, replay buffer and schedules.

        Args:
            run: A run directory, or a `Run` that has one.
            out: A new directory for the continuation. Without it, an agent's directory is continued, and one
                from `train` or `retrain` is left as it is.
            data: The run's original dataset, if it has moved.
            reward: The reward function, if it was a Python object or `module:name`.
            settings: Settings to change, as in `hybridrl.resume`.
            callbacks: Instances of `Callback`.
        """
        agent, context = cls.__new__(cls), RunContext(out, callbacks)
        with _exit_on_error(context), contextlib.ExitStack() as lock:
            saved, changes = lock.enter_context(SavedRun.open(run)), gather_settings(None, settings, {})
            trainer = ExternalTrainer.restore(
                saved, "agent", saved.load_offline_data(data), reward, changes, context
            )
            if out is None and saved.metadata.driver == "agent":
                context.push(lock.pop_all())
                trainer.start(saved)
            else:
                trainer.start()
            if context.directory is None:
                logging.getLogger("hybridrl").warning("Without `out`, what this agent learns is not saved.")
            agent._attach(trainer)
        return agent

    def _attach(self, trainer: ExternalTrainer) -> None:
        self._trainer, self._spaces = trainer, trainer.plan.task.spaces
        self._result: Run | None = None
        self._expected_input: PolicyInput | None = None  # The next one of the episode in progress.
        self._acted_input: PolicyInput | None = None
        self._policy_state: PolicyState = {}  # Before the next step.
        self._next_policy_state: PolicyState = {}
        self._episode_id, self._return = 0, 0.0
        self._returns: list[float] = []
        self._update_step, self._has_new_episode = trainer.online_steps, False
        if not trainer.session.iteration_count:
            trainer.learn_offline()
        self._behavior_policy = trainer.plan.learner.behaviour(trainer.session.state)

    @property
    def policy(self) -> SavedPolicy:
        """The current policy, without exploration. Nothing has verified it."""
        return SavedPolicy(self._trainer.get_policy(), self._trainer.metadata.policy_origin)

    @property
    def steps(self) -> int:
        """The number of transitions that it has observed, over all resumptions."""
        return self._trainer.online_steps

    def act(self, observation: Any, mask: Any = None) -> Any:
        """Return an action of the action space, with exploration.

        Args:
            observation: The current observation. Unless it is the latest `next_observation` of an episode in
                progress, it starts a new episode.
            mask: Which discrete actions are allowed.
        """
        policy_input = self._build_policy_input(observation, mask)
        actions, self._next_policy_state = self._select_actions(policy_input)
        self._acted_input = policy_input
        return int(actions[0]) if self._spaces.action.is_discrete else actions[0]

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool = False,
        truncated: bool = False,
        next_mask: Any = None,
    ) -> None:
        """Record one transition.

        Args:
            observation: The observation before the step.
            action: The action that was really taken, whoever chose it.
            reward: The step's reward.
            next_observation: The observation after the step.
            terminated: Whether the episode terminated.
            truncated: Whether the episode was truncated.
            next_mask: Which discrete actions are allowed after the step.
        """
        trainer, spaces = self._get_open_trainer(), self._spaces
        if not trainer.plan.steps:
            raise InputError(
                f"{trainer.plan.run.algo} learns from its log alone, so it has nothing to observe."
            )
        before, next_state = self._build_policy_input(observation, None), self._next_policy_state
        if self._acted_input is not None and _are_equal(self._acted_input.observations, before.observations):
            before = before._replace(masks=self._acted_input.masks)
        elif create_policy_state(self._behavior_policy, 1):  # Its memory must include this step too.
            next_state = self._select_actions(before)[1]
        after = build_policy_input(spaces, next_observation, int(before.steps[0]) + 1, next_mask)
        episode_id = self._episode_id if before.steps[0] else trainer.next_episode_id
        is_truncated = bool(truncated) or after.steps[0] == trainer.plan.run.episode_limit
        masks = [before.masks, after.masks]
        if any(mask is not None for mask in masks):
            masks = [np.ones((1, spaces.action.count), bool) if mask is None else mask for mask in masks]
        transition = Transitions(
            before.observations,
            self._validate_action(action),
            _validate_reward(reward),
            after.observations,
            np.array([bool(terminated)]),
            np.array([is_truncated and not terminated]),
            before.steps,
            np.array([episode_id]),
            *masks,
        )
        trainer.plan.sources.replay.add(transition)
        self._return = float(transition.rewards[0]) + (self._return if before.steps[0] else 0)
        self._episode_id, self._expected_input = episode_id, None if terminated or is_truncated else after
        self._policy_state, self._acted_input = next_state, None
        if self._expected_input is None:
            self._returns.append(self._return)
            self._has_new_episode = True
        trainer.update_snapshot()

    def update(self) -> None:
        """Learn from the transitions since the last update, once they are enough for one iteration."""
        trainer = self._get_open_trainer()
        collector, metrics = trainer.plan.learner.collector, trainer.session.metrics
        is_due = self._has_new_episode
        if isinstance(collector, StepCollector):
            is_due = self.steps - self._update_step >= collector.steps
        if is_due and not trainer.context.is_stop_requested:
            trainer.update()
            self._behavior_policy = trainer.plan.learner.behaviour(trainer.session.state)
            self._update_step, self._has_new_episode = self.steps, False
            previous = metrics[-1]["online_steps"] if metrics else 0
            interval = trainer.plan.evaluation.check_every or DEFAULT_INTERVAL
            if self.steps - previous >= max(interval, min(previous / 10, 10_000)):
                trainer.record_metrics(
                    **({"played_return": float(np.mean(self._returns))} if self._returns else {})
                )
                self._returns = []
            trainer.update_snapshot()
        if trainer.context.is_stop_requested:
            raise StopTraining

    def close(self) -> Run:
        """Save everything, write the report, and release the run directory."""
        if self._result is None:
            with self._trainer.context:
                self._result = self._trainer.finish()
        return self._result

    def __enter__(self) -> Self:
        self._trainer.context.exit_on_sigterm()
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> bool:
        if error is None or isinstance(error, StopTraining) or self._result is not None:
            self.close()
            return isinstance(error, StopTraining)
        if not isinstance(error, DivergenceError):
            with contextlib.suppress(RunError):
                self._trainer.context.record_policy(self._trainer.get_policy())
        self._trainer.context.__exit__(error_type, error, traceback)
        return False

    def _get_open_trainer(self) -> ExternalTrainer:
        if self._result is not None:
            raise InputError("This agent is closed. Continue with Agent.resume.")
        return self._trainer

    def _select_actions(self, policy_input: PolicyInput) -> tuple[np.ndarray, PolicyState]:
        state = create_policy_state(self._behavior_policy, 1)
        if policy_input.steps[0] and state.keys() == self._policy_state.keys():
            state = self._policy_state
        return select_actions(self._behavior_policy, policy_input, state, self._trainer.session.rng)

    def _build_policy_input(self, observation: Any, mask: Any) -> PolicyInput:
        """An observation continues the episode in progress only if it is that episode's latest."""
        policy_input, expected = build_policy_input(self._spaces, observation, 0, mask), self._expected_input
        if expected is None:
            return policy_input
        if _are_equal(expected.observations, policy_input.observations):
            return expected if mask is None else expected._replace(masks=policy_input.masks)
        if not isinstance(self._trainer.plan.learner.collector, StepCollector):
            raise InputError(
                "This learner counts the steps of an episode, and this observation is not the last "
                "next_observation. End each episode with terminated or truncated."
            )
        return policy_input

    def _validate_action(self, action: Any) -> np.ndarray:
        (leaf,) = self._spaces.action.leaves
        with contextlib.suppress(TypeError, ValueError):
            values = np.asarray(action, float).reshape(leaf.size)
            tolerance = 1e-6 * np.abs(values) if np.dtype(leaf.dtype).kind == "f" else 0
            fits = (
                np.isfinite(values)
                & (values >= leaf.low - np.array(tolerance))
                & (values <= leaf.high + np.array(tolerance))
            )
            if fits.all() and (np.abs(values.astype(leaf.dtype) - values) <= tolerance + 1e-30).all():
                return values.astype(leaf.dtype).reshape(1, *leaf.shape)
        raise InputError(f"The action {action!r} is not one of the action space.")


def _validate_reward(reward: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite((rewards := np.array(reward, np.float32).reshape(1))[0]):
            return rewards
    raise InputError(f"The reward must be one finite number, not {reward!r}.")


def _are_equal(first: ObservationDict, second: ObservationDict) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in first)


@contextlib.contextmanager
def _exit_on_error(context: RunContext) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.push(context)
        yield
        stack.pop_all()
