"""The explorer of any `MinibatchLearner`: count-based for small spaces, and otherwise distillation."""

from typing import Any

import numpy as np

from hybridrl.algorithms.exploration.bonus import BonusConfig, Explorer
from hybridrl.algorithms.exploration.count_based import CountExplorer, count_action_cells
from hybridrl.algorithms.exploration.distillation import DistillationExplorer, DistillationExplorerState
from hybridrl.algorithms.guided_hyq import GuidedHyQ
from hybridrl.algorithms.minibatch import MinibatchLearner
from hybridrl.core.errors import InputError
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.nets.features import get_encoded_size

MAX_COUNTED_INPUTS = 512
MAX_COUNTED_ACTIONS = 32


class OffPolicyExplorer(Explorer):
    """Unless `bonus_kind` is set, a resumed run keeps the kind of explorer that it has trained."""

    def __init__(self, base: MinibatchLearner, config: BonusConfig):
        if config.bonus_kind == "elliptical":
            raise InputError(
                "bonus_kind='elliptical' needs algo='hyq'. Network learners take 'counts' or 'distillation'."
            )
        if config.bonus and isinstance(base, GuidedHyQ):
            raise InputError(
                f"preset=guided takes no bonus, but bonus={config.bonus}: its cloning loss would keep the "
                "explorer to the offline actions."
            )
        spaces = base.rule.spaces
        input_count = sum(map(get_encoded_size, spaces.observation.leaves))
        action_count = count_action_cells(spaces.action)
        self.is_countable = input_count <= MAX_COUNTED_INPUTS and action_count <= MAX_COUNTED_ACTIONS
        if config.bonus_kind == "counts" and not self.is_countable:
            raise InputError(
                f"bonus_kind='counts' takes up to {MAX_COUNTED_INPUTS} inputs and {MAX_COUNTED_ACTIONS} "
                f"discretized actions, but there are {input_count:,} and {action_count:,}."
            )
        self.kind = config.bonus_kind
        self.explorers = {
            "counts": CountExplorer(base, config),
            "distillation": DistillationExplorer(base, config),
        }

    def update(self, state: Any, base_state: Any, sources: MixedBuffer, rng: np.random.Generator) -> Any:
        default_kind = "counts" if self.is_countable else "distillation"
        stored_kind = None if state is None else _get_kind(state)
        kind = self.kind or stored_kind or default_kind
        return self.explorers[kind].update(state if kind == stored_kind else None, base_state, sources, rng)

    def behaviour(self, state: Any) -> Any:
        return self.explorers[_get_kind(state)].behaviour(state)


def _get_kind(state: Any) -> str:
    return "distillation" if isinstance(state, DistillationExplorerState) else "counts"
