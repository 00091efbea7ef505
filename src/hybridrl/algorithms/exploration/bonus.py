"""An exploration bonus for a hybrid learner: a second, optimistic learner that only collects data.

The base learner is unchanged. It trains on the true rewards of all collected transitions, and its policy is
the one evaluated and saved, so the bonus need not decay. The split is that of Whitney et al., "Decoupled
Exploration and Exploitation Policies for Sample-Efficient Reinforcement Learning", 2021.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from annotated_types import Interval

from hybridrl.algorithms.learner import Learner
from hybridrl.algorithms.wrappers import LearnerWrapper
from hybridrl.core.protocols import PolicyInput, PolicyState, create_policy_state, select_actions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer


@dataclass(frozen=True)
class BonusConfig:
    """The settings of the exploration bonus.

    Args:
        bonus: The weight of the novelty. 0 disables the explorer.
        bonus_kind: The novelty measure. By default, the one that suits the oracle or network.
        explorer_share: The fraction of the environment instances that the explorer controls.
    """

    bonus: Annotated[float, Interval(ge=0, le=1000)] = 0.0
    bonus_kind: Literal["counts", "elliptical", "distillation"] | None = None
    explorer_share: Annotated[float, Interval(gt=0, le=1)] = 0.5


class Explorer(ABC):
    """Built as `Explorer(base_learner, config)`. Its state is checkpointed like a learner's."""

    @abstractmethod
    def update(self, state: Any, base_state: Any, sources: MixedBuffer, rng: np.random.Generator) -> Any:
        """`state` is None at first. `base_state` is the base learner's, after the same iteration."""

    @abstractmethod
    def behaviour(self, state: Any) -> Any:
        """Return a `Policy` or a `StatefulPolicy`."""


@dataclass(frozen=True)
class SplitPolicy:
    """The first `count` rows follow `first`. Rows keep their order, so an episode never leaves that group."""

    first: Any  # A `Policy` or a `StatefulPolicy`, as is `rest`.
    rest: Any
    count: int

    def create_state(self, row_count: int) -> PolicyState:
        """Every row has the states of both policies, with their names prefixed by the group."""
        return {
            prefix + name: values
            for prefix, policy in (("first.", self.first), ("rest.", self.rest))
            for name, values in create_policy_state(policy, row_count).items()
        }

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        groups = np.split(np.arange(len(policy_input.steps)), [self.count])
        actions, next_state = [], {name: values.copy() for name, values in state.items()}
        for prefix, policy, rows in zip(("first.", "rest."), (self.first, self.rest), groups, strict=True):
            if not len(rows):
                continue
            group_state = {
                name.removeprefix(prefix): state[name][rows] for name in state if name.startswith(prefix)
            }
            group_actions, group_state = select_actions(policy, policy_input.take(rows), group_state, rng)
            actions.append(group_actions)
            for name, values in group_state.items():
                next_state[prefix + name][rows] = values
        return np.concatenate(actions), next_state


class BonusState(NamedTuple):
    base: Any
    explorer: Any


class BonusLearner(LearnerWrapper):
    """Its state is a `BonusState`, or the base's state while `bonus` is 0, so a resumed run can switch."""

    def __init__(self, base: Learner, config: Any, explorer_class: Callable[[Any, BonusConfig], Explorer]):
        super().__init__(base, config)
        self.explorer = explorer_class(base, config)

    def get_base_state(self, state: Any) -> Any:
        return state.base if isinstance(state, BonusState) else state

    def update(self, state: Any, sources: MixedBuffer, rng: np.random.Generator) -> Any:
        base_state = self.base.update(self.get_base_state(state), sources, rng)
        if not self.config.bonus:
            return base_state
        explorer_state = state.explorer if isinstance(state, BonusState) else None
        return BonusState(base_state, self.explorer.update(explorer_state, base_state, sources, rng))

    def behaviour(self, state: Any) -> Any:
        base_policy = super().behaviour(state)
        if not (self.config.bonus and isinstance(state, BonusState)):
            return base_policy
        explorer_count = math.ceil(self.config.explorer_share * self.collector.width)
        return SplitPolicy(self.explorer.behaviour(state.explorer), base_policy, explorer_count)
