"""Offline pretraining and online fine-tuning of any value-based learner.

The offline ratio is 1 before the first online step, and 0 from then on. Updates resume once the pretrained
policy has collected `warm_up_steps` transitions, since updates on a few would undo the pretraining (Zhou et
al., "Efficient Online Reinforcement Learning Fine-Tuning Need Not Retain Offline Data", 2024).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridrl.algorithms.learner import Learner, TaskSpec
from hybridrl.algorithms.wrappers import LearnerWrapper, WrapperFactory
from hybridrl.core.errors import InputError
from hybridrl.core.settings import Count, CountOrZero
from hybridrl.data.buffers.mixed_buffer import MixedBuffer


@dataclass(frozen=True)
class FinetuneConfig:
    base: str = "cql"
    pretraining_rounds: Count = 1  # By default, the base's `offline_rounds`.
    warm_up_steps: CountOrZero = 500


class Finetune(LearnerWrapper):
    Config = FinetuneConfig
    offline_rounds = 1  # That iteration does all the pretraining.

    def update(self, state: Any, sources: MixedBuffer, rng: np.random.Generator) -> Any:
        steps = sources.replay.insert_count
        if 0 < steps < self.config.warm_up_steps:
            return state
        for _ in range(1 if steps else self.config.pretraining_rounds):
            state = self.base.update(state, sources, rng)
        return state


def create_finetune_factory(base_name: str, base: type[Learner], problem: TaskSpec) -> WrapperFactory:
    hint = "Set base to an algorithm that learns values offline, such as cql, dqfd, deep-hyq or rlpd."
    if base is Finetune:
        raise InputError(f"finetune cannot be its own base. {hint}")
    if base.defaults(problem).get("offline_share") == 0:
        raise InputError(
            f"base={base_name} does not learn from offline data, so it cannot be pretrained. {hint}"
        )
    if not base.needs_rewards or base.needs_expert:
        raise InputError(f"base={base_name} ignores rewards, so it has no values to fine-tune. {hint}")
    schedule = {"offline_share": 1, "final_offline_share": 0, "share_steps": 1}
    pretraining = {"opening_rounds": 1, "pretraining_rounds": base.offline_rounds}
    return WrapperFactory(base, FinetuneConfig, Finetune, schedule | pretraining)
