"""The deterministic policy of a model that outputs one logit for each discrete action."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hybridrl.acting.policies import GreedyPolicy
from hybridrl.core.protocols import PolicyInput
from hybridrl.nets import layers
from hybridrl.nets.network import NetworkPolicy


@dataclass(frozen=True)
class CategoricalPolicy(NetworkPolicy, GreedyPolicy):
    """Selects the allowed action with the highest logit. Its `values` are the logits."""

    kind: ClassVar[str] = "categorical"

    def values(self, policy_input: PolicyInput) -> np.ndarray:
        return layers.dense(self.weights["head"], self.compute_hidden_features(policy_input.observations))
