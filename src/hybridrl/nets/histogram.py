"""Regression as classification: a value in [0, 1] is a histogram over evenly spaced bin centers.

Farebrother et al., "Stop Regressing", ICML 2024. The cross-entropy's gradient is bounded, whatever the error.
"""

import jax
import numpy as np

from hybridrl.nets.layers import Array

_LOGISTIC_SLOPE = 2.27  # For each bin. The kernel is close to a Gaussian with a standard deviation of ¾ bin.


def encode_histogram(values: Array, bin_count: int) -> Array:
    """Return probabilities with shape (rows, `bin_count`): a logistic kernel around each clipped value."""
    edges = np.arange(bin_count + 1, dtype=np.float32) - 0.5
    cumulative = jax.nn.sigmoid(_LOGISTIC_SLOPE * (edges - (bin_count - 1) * values.clip(0, 1)[:, None]))
    return (cumulative[:, 1:] - cumulative[:, :-1]) / (cumulative[:, -1:] - cumulative[:, :1])


def decode_histogram(logits: Array) -> Array:
    """Return the mean of the histograms on the last axis of `logits`, for NumPy or JAX arrays."""
    xp = logits.__array_namespace__()
    weights = xp.exp(logits - logits.max(-1, keepdims=True))
    return (weights * np.linspace(0, 1, logits.shape[-1], dtype=np.float32)).sum(-1) / weights.sum(-1)
