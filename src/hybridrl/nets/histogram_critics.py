"""An ensemble of critics with batch normalization, each of which outputs a histogram's logits.

Palenicek et al., "XQC: Well-Conditioned Optimization Accelerates Deep Reinforcement Learning", 2025. There,
the next state-action pairs join every batch. Here they are normalized with stored statistics, which halves
the cost: the online weights hold the latest batch's, so the target weights hold their Polyak average.
"""

import itertools

import jax
import numpy as np

from hybridrl.nets import layers
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array, Layer
from hybridrl.nets.network import Architecture

STATISTICS = "statistics"  # The prefix of the layers that hold means and variances, and have no gradient.


def init_critics(
    rng: np.random.Generator,
    input_size: int,
    hidden: tuple[int, ...],
    critic_count: int,
    bin_count: int,
    architecture: Architecture,
) -> Weights:
    """Return the weights of `critic_count` critics, which is the first axis of each array."""

    def init_critic() -> Weights:
        if architecture.network is not None:
            weights, size = architecture.init_torso(rng, input_size, hidden, "critic")
            return weights | {"head": _init_head(rng, size, bin_count)}
        weights = {"head": _init_head(rng, hidden[-1], bin_count)}
        for depth, (inputs, outputs) in enumerate(itertools.pairwise((input_size, *hidden))):
            ones = np.ones((1, outputs), np.float32)
            weight, bias = layers.init(rng, inputs, outputs)["weight"], ones * rng.normal(0, 0.3, outputs)
            weights[f"critic{depth}"] = {"weight": weight, "scale": ones, "bias": bias.astype(np.float32)}
            weights[f"{STATISTICS}{depth}"] = {"mean": 0 * ones, "variance": ones}
        return weights

    return jax.tree.map(lambda *arrays: np.stack(arrays), *(init_critic() for _ in range(critic_count)))


def apply_critics(
    architecture: Architecture, weights: Weights, inputs: Array, use_batch_statistics: bool = False
) -> tuple[Array, Weights]:
    """Return logits with shape (critics, rows, bins), and the statistics that normalized each layer.

    Args:
        architecture: A registered torso replaces the built-in one, and has no batch normalization.
        weights: As from `init_critics`.
        inputs: The embedded observations and the actions, with shape (rows, size).
        use_batch_statistics: Whether to use the statistics of `inputs`, and not those in `weights`.
    """
    if architecture.network is not None:
        return layers.dense(weights["head"], architecture.apply_ensemble(weights, inputs, "critic")), {}
    values, statistics = inputs, {}
    for depth in itertools.count():
        if (layer := weights.get(f"critic{depth}")) is None:
            break
        name, values = f"{STATISTICS}{depth}", values @ layer["weight"]
        statistics[name] = moments = _compute_moments(values) if use_batch_statistics else weights[name]
        gain = layer["scale"] * (moments["variance"] + 1e-5) ** -0.5
        values = layers.relu((values - moments["mean"]) * gain + layer["bias"])
    return layers.dense(weights["head"], values), statistics


def _compute_moments(values: Array) -> Layer:
    mean = values.mean(-2, keepdims=True)
    return {"mean": mean, "variance": ((values - mean) ** 2).mean(-2, keepdims=True)}


def _init_head(rng: np.random.Generator, input_size: int, bin_count: int) -> Layer:
    layer = layers.init(rng, input_size, bin_count, gain=0.1)
    return layer | {"bias": layer["bias"][None]}
