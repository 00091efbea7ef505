"""Learners that wrap another learner, such as fine-tuning and the exploration bonus."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, make_dataclass, replace
from typing import Any

import numpy as np

from hybridrl.algorithms.learner import Learner, Metrics, TaskSpec
from hybridrl.core.protocols import Collector, Policy, PolicyInput, StorablePolicy
from hybridrl.core.settings import get_setting_names
from hybridrl.data.buffers.mixed_buffer import MixedBuffer

_TRAITS = ("default_steps", "offline_rounds", "needs_rewards", "needs_expert", "relabels", "on_policy")


class LearnerWrapper(Learner[Any]):
    """Delegates to `base`. A subclass overrides what it changes.

    Args:
        base: The wrapped learner.
        config: The settings of the wrapper and of `base`, in one dataclass.
    """

    def __init__(self, base: Learner, config: Any):
        self.base, self.config = base, config
        for name in _TRAITS:
            setattr(self, name, vars(type(self)).get(name, getattr(base, name)))

    def get_base_state(self, state: Any) -> Any:
        return state

    @property
    def collector(self) -> Collector:
        return self.base.collector

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> Any:
        return self.base.init(sources, rng)

    def policy(self, state: Any) -> StorablePolicy:
        return self.base.policy(self.get_base_state(state))

    def behaviour(self, state: Any) -> Policy:
        return self.base.behaviour(self.get_base_state(state))

    def metrics(self, state: Any) -> Metrics:
        return self.base.metrics(self.get_base_state(state))

    def values(self, state: Any, policy_input: PolicyInput) -> np.ndarray | None:
        return self.base.values(self.get_base_state(state), policy_input)


@dataclass(frozen=True)
class WrapperFactory:
    """Builds a wrapped learner, with the interface of a `Learner` class: `factory(problem, config)`.

    Args:
        base: The class of the wrapped learner, which supplies the other class attributes.
        wrapper_config: The dataclass of the wrapper's settings.
        wrap: Builds the wrapper from the wrapped learner and the merged config.
        default_settings: Defaults that override those of `base`.
    """

    base: type[Learner]
    wrapper_config: type
    wrap: Callable[[Learner, Any], LearnerWrapper]
    default_settings: Mapping[str, Any] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        if name == "Config":
            return _merge_configs(self.wrapper_config, self.base.Config)
        return getattr(self.base, name)

    def defaults(self, problem: TaskSpec) -> dict[str, Any]:
        return {**self.base.defaults(problem), **self.default_settings}

    def __call__(self, problem: TaskSpec, config: Any) -> LearnerWrapper:
        base_settings = {name: getattr(config, name) for name in get_setting_names(self.base.Config)}
        base = self.base(problem, self.base.Config(**base_settings))
        return self.wrap(base, replace(config, **vars(base.config)))  # The base may resolve some settings.


@functools.cache
def _merge_configs(*config_types: type) -> type:
    """Settings share one flat namespace, so a wrapped learner's `Config` has the fields of both."""
    return make_dataclass("Config", [], bases=config_types, frozen=True)
