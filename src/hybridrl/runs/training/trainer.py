"""The trainer: it runs the training loop on a simulator, evaluates policies, and counts every step."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from hybridrl.acting.collectors import StepCollector
from hybridrl.core.errors import SimulatorError
from hybridrl.core.protocols import Policy
from hybridrl.data.dynamics.check import find_mismatch
from hybridrl.data.dynamics.online import compare_with_experience, is_comparison_due
from hybridrl.envs.factory import EnvFactory
from hybridrl.runs.evaluation.budget import EvaluationBudget
from hybridrl.runs.evaluation.coverage import estimate_coverage
from hybridrl.runs.evaluation.evaluator import PolicyEvaluator
from hybridrl.runs.evaluation.rollouts import DiscountedReturns
from hybridrl.runs.evaluation.summaries import summarize_preliminary
from hybridrl.runs.training.checkpoint import Checkpoint, TrainerCounters, TrainerState
from hybridrl.runs.training.loop import learn
from hybridrl.runs.training.plan import TrainingPlan
from hybridrl.runs.training.progress import show_progress
from hybridrl.runs.training.results import Run
from hybridrl.runs.training.run_context import RunContext
from hybridrl.runs.training.session import StateSnapshot, TrainingSession


class Trainer:
    """Trains on a simulator.

    Args:
        plan: The settings, the learner and its buffers.
        env_factory: The simulator.
        context: The owner of the run.
        baseline: The policy that the result is compared with.
        setup_steps: The simulator steps that were taken before the run started.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        env_factory: EnvFactory,
        context: RunContext,
        baseline: Policy | None,
        setup_steps: int,
    ):
        self._plan, self._env_factory, self._context, run = plan, env_factory, context, plan.run
        learner_rng, *self._rngs = np.random.default_rng(run.seed).spawn(3)
        self.session = TrainingSession(plan, learner_rng, context.timer)
        self._counters = TrainerCounters(setup_steps=setup_steps)
        self._failed_iteration: int | None = None
        max_envs = run.max_envs or 2**31
        env_count = min(plan.learner.collector.width, plan.steps, max(1, max_envs // 2))
        self._runner = env_factory.create_runner(env_count, self._rngs[0], run.episode_limit)
        self._evaluation_runner = env_factory.create_evaluation_runner(
            self._rngs[1], run.episode_limit, max(1, max_envs - env_count), is_paired=baseline is not None
        )
        self._evaluator = PolicyEvaluator(
            self._evaluation_runner, self._rngs[1], run.targets, plan.evaluation, baseline
        )
        if plan.offline_data is not None and plan.offline_data.has_rewards:
            summary = plan.offline_data.summarize_returns(run.episode_limit)
            extremes = [summary[key] for key in ("log_return_worst", "log_return_best")]
            self._evaluator.observe_metrics({"return": [value for value in extremes if value is not None]})

    def run(self, progress: bool) -> Run:
        """Train until a stop condition holds, and return the result. The context must have been started."""
        context, plan = self._context, self._plan
        context.exit_on_sigterm()
        if plan.task.spaces.observation.has_images and isinstance(plan.learner.collector, StepCollector):
            from threadpoolctl import threadpool_limits

            # Acting overlaps with the updates, and idle BLAS threads would spin on the cores that they need.
            context.enter_context(threadpool_limits(1, "blas"))
        self._update_snapshot()
        if self._counters.result is None:
            with contextlib.ExitStack() as stack:
                if progress:
                    context.callbacks.append(stack.enter_context(show_progress(plan.steps)))
                self._train()
                self._finish()
        assert self._evaluator.best is not None and self._counters.result is not None
        outcome: dict[str, Any] = self._count_steps() | {"repeated_steps": self._counters.repeated_steps}
        outcome |= {"target_success_rate": plan.run.target_success_rate}
        outcome |= {"baseline": context.metadata.roles["baseline"]}
        outcome["dynamics"] = (
            "inconsistent" if find_mismatch(self.session.problems) else context.metadata.dynamics
        )
        outcome |= self._counters.result
        return_range = list(self._evaluator.state.ranges.get("return", ())) or None
        return context.finish(
            self._take_snapshot, self._evaluator.best.policy, outcome, return_range=return_range
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Continue from `checkpoint`. With other stop conditions, a finished run is open again."""
        state = checkpoint.trainer
        assert state is not None
        self.session.restore(checkpoint)
        self._counters, self._failed_iteration, runner_state = (
            state.counters,
            state.failed_iteration,
            state.runner,
        )
        for rng, rng_state in zip(self._rngs, state.rng_states, strict=True):
            rng.bit_generator.state = rng_state
            if state.has_failed_twice:  # The same seeds would lead to the same failure.
                rng.random()
        self._evaluation_runner.steps_taken, self._runner.steps_taken = (
            state.evaluation_steps,
            runner_state.steps_taken,
        )
        ranges, self._evaluator.state = self._evaluator.state.ranges, state.evaluator
        self._evaluator.observe_metrics(ranges)
        if (state.counters.result or {}).get("stopped_by_callback") or any(
            state.stop_conditions.get(name) != value for name, value in self._plan.stop_conditions.items()
        ):
            self._evaluator.reopen()
            self._counters = self._counters._replace(is_evaluated=False)
            if self._counters.result is not None:
                self._counters = self._counters._replace(
                    result=None,
                    budget_start_step=runner_state.steps_taken,
                    budget_start_evaluation_step=state.evaluation_steps,
                )
        histories, is_finished = runner_state.action_histories.values(), self._counters.result is not None
        replay_steps = len(runner_state.steps) * max(
            (len(history["actions"]) for history in histories), default=0
        )
        if (
            is_finished
            or state.has_failed_twice
            or self._runner.steps_taken + replay_steps > self._get_step_limit()
        ):
            runner_state = replace(runner_state, action_histories={})
        is_restored, step_count = self._runner.restore(runner_state)
        self.add_repeated_steps(step_count)
        if not is_restored and not is_finished:
            self.session.add_warning(
                f"The episodes in progress at step {self._runner.steps_taken:,} could not be restored, "
                "so new ones started there."
            )

    def add_repeated_steps(self, count: int) -> None:
        self._counters = self._counters._replace(repeated_steps=self._counters.repeated_steps + count)

    def _train(self) -> None:
        session, plan = self.session, self._plan
        states = learn(
            plan.learner,
            session.state,
            plan.sources,
            self._runner,
            plan.steps,
            session.rng,
            session.iteration_count,
            session.timer.phase,
            plan.run.opening_rounds,
            self._get_step_limit,
        )
        while True:
            if not self._counters.is_evaluated and self._is_evaluation_due():
                self._evaluate()
            if self._should_stop() or (state := next(states, None)) is None:
                break
            session.advance_to(state)
            episodes, counters = self._runner.episode_tracker.pop_results(), self._counters
            if episodes:
                self._evaluator.observe_metrics(episodes.get_metrics())
            self._counters = counters._replace(
                is_evaluated=False,
                training_return_sum=counters.training_return_sum + float(episodes.returns.sum()),
                training_episode_count=counters.training_episode_count + len(episodes),
            )
            self._update_snapshot()
            self._context.record_iteration(self._runner.steps_taken)
        state = self._evaluator.state
        if not (self._counters.is_evaluated or state.is_confirmed) or state.latest is None:
            self._evaluate()

    def _should_stop(self) -> bool:
        max_seconds = self._plan.run.max_seconds or math.inf
        has_timed_out = self.session.iteration_count > 0 and self.session.timer.seconds >= max_seconds
        return self._evaluator.state.is_confirmed or self._context.is_stop_requested or has_timed_out

    def _is_evaluation_due(self) -> bool:
        if not self._evaluator.is_due(self._get_budget()):
            return False
        if self._env_factory.is_singleton and self._runner.active_count:
            self._runner.stop_starting_episodes()  # Evaluation needs the instance that this episode is using.
            return False
        return True

    def _evaluate(self) -> None:
        session, learner, counters = self.session, self._plan.learner, self._counters
        with session.timer.phase("learning"):  # These block on updates that are still in progress.
            learner_metrics, policy = session.compute_metrics(), learner.policy(session.state)
        with session.timer.phase("verifying"):
            if session.metrics and is_comparison_due(
                session.metrics[-1]["online_steps"], self._runner.steps_taken
            ):
                self._compare_dataset()
            discounted = DiscountedReturns(getattr(learner.config, "discount", 1.0))
            candidate = self._evaluator.evaluate(policy, self._get_budget(), discounted.add)
            metrics = self._count_steps() | learner_metrics | {"seconds": session.timer.seconds}
            if count := counters.training_episode_count:
                metrics |= {
                    "training_return_mean": counters.training_return_sum / count,
                    "training_episodes": count,
                }
            if candidate.episodes and discounted.starts is not None:
                metrics |= summarize_preliminary(candidate.episodes)
                if (predicted := learner.values(session.state, discounted.starts)) is not None:
                    metrics["predicted_return"] = float(predicted.mean())
                    metrics["realised_return"] = float(discounted.returns.mean())
        self._context.record_metrics(metrics, policy)
        target, ranges = self._plan.run.target_return, self._evaluator.state.ranges
        if (
            target
            and candidate.episodes
            and np.allclose([ranges["return"][1], candidate.episodes.mean_return], target, 1e-6, 0)
        ):
            session.add_warning(
                f"target_return={target:g} equals the highest return of any episode so far. No number of "
                "episodes can confirm that a mean reaches its maximum, so training continues. "
                "Give a slightly lower target."
            )
        if self._evaluator.best is candidate:
            session.rollback_state = session.state
        self._counters = counters._replace(
            is_evaluated=True, training_return_sum=0.0, training_episode_count=0
        )
        self._update_snapshot()

    def _finish(self) -> None:
        session, plan, horizon = self.session, self._plan, self._env_factory.horizon
        with session.timer.phase("verifying"):
            result = self._evaluator.finish(self._get_budget()) | {"coverage": None}
            best = self._evaluator.best
            assert best is not None
            if plan.offline_data is not None:
                self._compare_dataset()
                result |= plan.offline_data.summarize_returns(
                    plan.run.episode_limit, best.transitions, session.problems
                )
            if (buffer := plan.sources.log) is not None and best.transitions is not None:
                rng, size = np.random.default_rng(0), len(best.transitions)
                samples = (buffer.table.take(buffer.sample_indices(size, rng)) for _ in range(2))
                result["coverage"] = estimate_coverage(best.policy, best.transitions, *samples)
        result["stopped_by_callback"] = self._context.is_stop_requested
        self._counters = self._counters._replace(result=result)
        if not session.metrics[-1]["updates"]:
            session.add_warning(
                f"The policy is untrained: no updates were made in online_steps={self._runner.steps_taken}. "
                "The run had too few steps or offline_updates, or observed no nonzero reward."
            )
        if not result["episodes"]:
            session.add_warning(
                "The policy is untested: evaluation_steps or total_steps left too few steps for one episode."
            )
        elif horizon and not plan.run.horizon and result["test_steps"] > horizon * result["episodes"]:
            session.add_warning(
                f"Episodes last longer than the environment's horizon attribute, {horizon}. "
                "If that is not their length, give horizon (--horizon) or algo='deep-hyq'."
            )

    def _compare_dataset(self) -> None:
        """Warn if the offline dataset disagrees with the online transitions so far."""
        plan, data = self._plan, self._plan.offline_data
        if (
            data is None
            or plan.run.dynamics_check == "off"
            or plan.learner.relabels
            or find_mismatch(self.session.problems)
        ):
            return
        compares_rewards = data.has_rewards and data.reward is None
        if mismatch := compare_with_experience(
            data.table, plan.sources.replay, plan.task.spaces, bool(plan.task.horizon), compares_rewards
        ):
            self.session.add_warning(mismatch)

    def _count_steps(self) -> dict[str, int]:
        online_steps = self._runner.steps_taken
        evaluation_steps = self._evaluation_runner.steps_taken + self._counters.setup_steps
        total_steps = online_steps + evaluation_steps + self._counters.repeated_steps
        return {
            "online_steps": online_steps,
            "evaluation_steps": evaluation_steps,
            "total_steps": total_steps,
        }

    def _get_budget(self) -> EvaluationBudget:
        plan, counters, steps = self._plan, self._counters, self._count_steps()
        if plan.steps:
            planned_steps = plan.steps - counters.budget_start_step
            progress = (steps["online_steps"] - counters.budget_start_step) / max(planned_steps, 1)
        else:
            planned_steps = plan.learner.default_steps
            progress = self.session.iteration_count / plan.learner.offline_rounds
        start = (
            counters.budget_start_evaluation_step
            and counters.budget_start_evaluation_step + counters.setup_steps
        )
        spent, total_limit = steps["evaluation_steps"] - start, plan.run.total_steps or math.inf
        limit = math.inf if plan.evaluation.evaluation_steps is None else plan.evaluation.evaluation_steps
        allowance = min(limit, max(total_limit - plan.steps - start, total_limit / 10))
        if math.isinf(limit) and plan.evaluation.verification_share:
            allowance = min(allowance, plan.evaluation.verification_share * planned_steps)
        remaining = min(limit - spent, total_limit - steps["total_steps"])
        return EvaluationBudget(steps["online_steps"], planned_steps, progress, spent, allowance, remaining)

    def _get_step_limit(self) -> float:
        """Return the online steps that `total_steps` permits, beside the reserve for the final evaluation."""
        if (total_limit := self._plan.run.total_steps) is None:
            return math.inf
        remaining = total_limit - self._count_steps()["total_steps"] - self._get_budget().reserve
        return self._runner.steps_taken + remaining

    def _update_snapshot(self) -> None:
        self._context.update_snapshot(self._take_snapshot)
        if (best := self._evaluator.best) is not None:
            self._context.record_policy(best.policy)

    def _take_snapshot(self) -> StateSnapshot:
        counters, evaluator_state, build_runner_state = (
            self._counters,
            self._evaluator.state,
            self._runner.take_snapshot(),
        )
        rng_states = [rng.bit_generator.state for rng in self._rngs]
        evaluation_steps, total_steps = (
            self._evaluation_runner.steps_taken,
            self._count_steps()["total_steps"],
        )

        def build_trainer_state(error: BaseException | None) -> TrainerState:
            discarded_steps = self._count_steps()["total_steps"] - total_steps
            failed_iteration = self.session.iteration_count if isinstance(error, SimulatorError) else None
            return TrainerState(
                counters._replace(repeated_steps=counters.repeated_steps + discarded_steps),
                rng_states,
                build_runner_state(),
                evaluator_state,
                evaluation_steps,
                self._plan.stop_conditions,
                failed_iteration,
                failed_iteration is not None and failed_iteration == self._failed_iteration,
            )

        return self.session.take_snapshot(build_trainer_state)
