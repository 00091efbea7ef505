"""The matrix products that each neural method needs. A gradient costs three passes."""

import itertools

from .tasks import ACTIONS, CONTROLS, OBSERVATION_SIZE
from .timing import measure_flop_rate


def estimate_forward_seconds(*sizes):
    """The CPU seconds of one row's pass through dense layers, at the rate of a large product."""
    return sum(2 * inputs * outputs for inputs, outputs in itertools.pairwise(sizes)) / measure_flop_rate()


def estimate_action_seconds(config):
    return estimate_forward_seconds(OBSERVATION_SIZE, *config["hidden"], ACTIONS)


def _create_pass_estimator(count):
    return lambda config: count(config) * estimate_action_seconds(config)


def _estimate_actor_critic(config):
    actor = estimate_forward_seconds(OBSERVATION_SIZE, *config["hidden"], 2 * CONTROLS)
    critics = config["critics"] * estimate_forward_seconds(OBSERVATION_SIZE + CONTROLS, *config["hidden"], 1)
    return actor + (3 + 1) * critics + (3 * actor + 2 * critics) / config["actor_stride"]


def _estimate_ppo(config):
    return 3 * (
        estimate_action_seconds(config) + estimate_forward_seconds(OBSERVATION_SIZE, *config["hidden"], 1)
    )


def _estimate_rnd(config):
    hidden = config["hidden"]
    predictor, target = (
        estimate_forward_seconds(OBSERVATION_SIZE, *hidden, hidden[-1], 32),
        estimate_forward_seconds(OBSERVATION_SIZE, *hidden, 32),
    )
    return _estimate_ppo(config) + config["predictor_share"] * (3 * predictor + target)


def _estimate_irl(config):
    return (3 + 1) * (
        estimate_action_seconds(config)
        + estimate_forward_seconds(OBSERVATION_SIZE, *config["reward_hidden"], 2 * ACTIONS)
    )


# The online network evaluates each later step of an n-step sequence, and the target network its last.
_estimate_q_learning = _create_pass_estimator(lambda config: 3 + config["n_step"] + 1)

_SECONDS_PER_ROW = {
    **dict.fromkeys(("deep-hyq", "dqn", "cql", "finetune"), _estimate_q_learning),
    **dict.fromkeys(("deep-hyac", "rlpd", "sac", "ddpgfd"), _estimate_actor_critic),
    **dict.fromkeys(("bc", "dagger"), _create_pass_estimator(lambda config: 3)),
    "dqfd": _create_pass_estimator(lambda config: 3 + 2 * 2),
    "irl": _estimate_irl,
    "ppo": _estimate_ppo,
    "rnd": _estimate_rnd,
}


def _estimate_natural_gradient(config, fits, steps, offline_ratio):
    actor = estimate_forward_seconds(OBSERVATION_SIZE, *config["actor_hidden"], ACTIONS)
    critic = estimate_forward_seconds(OBSERVATION_SIZE + ACTIONS, *config["critic_hidden"], 1)
    value, rows = actor + ACTIONS * critic, config["critic_steps"] * config["batch_size"]
    policy_step = config["actor_rows"] * (value + (3 + 10 * 4 + 1) * actor)  # Ten Fisher products, one trial.
    return fits * (rows * (3 * critic + offline_ratio * value) + policy_step) + steps * (actor + value)


def estimate_compute_seconds(algo, config, updates, steps):
    """Of the updates, and of choosing `steps` actions."""
    if algo == "deep-hyac":  # It stores derived settings as None. These are a small task's.
        config = config | {"hidden": config["hidden"] or (64, 64), "actor_stride": 2}
    if algo in ("hnpg", "trpo"):
        return _estimate_natural_gradient(config, updates, steps, offline_ratio=0.5 * (algo == "hnpg"))
    return updates * config["batch_size"] * _SECONDS_PER_ROW[algo](config) + steps * estimate_action_seconds(
        config
    )
