"""Gymnasium's Pendulum-v1 with five torques."""

import gymnasium
import numpy as np

KIND = "vector, dense reward"
EPSILON = 0.3

_TORQUES = np.linspace(-2, 2, 5, dtype=np.float32)


def make_env() -> gymnasium.Env:
    return gymnasium.wrappers.TransformAction(
        gymnasium.make("Pendulum-v1", disable_env_checker=True),
        lambda action: _TORQUES[[action]],
        gymnasium.spaces.Discrete(len(_TORQUES)),
    )


def select_action(observation: np.ndarray, rng: np.random.Generator) -> int:
    """Pump in the energy of standing upright, and balance near the top."""
    if rng.random() < EPSILON:
        return rng.integers(len(_TORQUES))
    cos, sin, speed = observation
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    torque = -10 * sin - 2 * speed if cos > 0.85 else missing_energy * np.sign(speed)
    return np.abs(_TORQUES - torque).argmin()
