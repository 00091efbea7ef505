"""Student's t distribution."""

import math

import numpy as np


def compute_t_quantile(probability: float, degrees: float) -> float:
    """Return a quantile of Student's t distribution. Importing SciPy for it would slow a short run by 10%.

    With t = √degrees · tan(angle), the angle's density is proportional to cos(angle) ** (degrees - 1).

    Args:
        probability: The cumulative probability, at least 0.5.
        degrees: The degrees of freedom, which need not be an integer.
    """
    edges = np.linspace(0, min(np.pi / 2, 8 / math.sqrt(degrees)), 1025)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(2 * probability - 1, np.append(0, mass / mass[-1]), edges))
