"""The settings of `deep-hyac`, and how those that are None follow from the task and the offline dataset."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

from annotated_types import Interval, MinLen

from hybridrl.algorithms.hyac.profile import DatasetProfile
from hybridrl.algorithms.minibatch import MinibatchConfig
from hybridrl.core.goals import ACHIEVED_GOAL
from hybridrl.core.settings import Count, CountOrZero, NonNegative, Positive, Share
from hybridrl.core.spaces import EnvSpaces

_MAX_SMALL_TASK_SIZE = 13  # Entries of the observation and the action together.
_MAX_SMALL_ACTION_SIZE = 6
_MAX_SHORT_EPISODE_STEPS = 100
_TELEOPERATION_SETTINGS = {
    "hidden": (128, 128),
    "actor_hidden": (256, 256, 256),
    "actor_stride": 1,
    "updates_per_step": 0.25,
    "pretraining_updates": 12_000,
    "modes": 4,
    "chunk_length": 4,
    "n_step": 4,
    "imitation": 8.0,
    "exploration_std": 0.05,
}

type LayerWidths = Annotated[tuple[Count, ...], MinLen(1)]


@dataclass(frozen=True)
class HyacConfig(MinibatchConfig):
    """The settings of `deep-hyac`, in addition to those of `MinibatchConfig`. None derives a setting.

    Args:
        actor_hidden: The layer widths of the actor. `hidden` gives those of the critics.
        critics: The size of the ensemble.
        bins: The number of bins in a critic's histogram.
        actor_learning_rate: The actor's initial learning rate.
        actor_stride: The actor loss uses one row in this many.
        pretraining_updates: The first updates on an offline dataset, in which the actor only imitates.
        imitation: The weight λ of imitation at full trust.
        trust_half_life: The online steps in which trust halves, unless the dataset holds demonstrations.
        modes: The number of actions that the actor proposes.
        chunk_length: The number of consecutive actions that the actor selects at once.
        exploration_std: The target entropy, as the standard deviation of a Gaussian on actions in [−1, 1].
        noise_correlation: The correlation between the exploration noise of consecutive steps.
        relabel_share: The fraction of sequences that get a goal which their episode reached.
    """

    hidden: LayerWidths | None = None  # type: ignore[assignment]
    n_step: Annotated[int, Interval(ge=1, le=100)] | None = None  # type: ignore[assignment]
    updates_per_step: Positive | None = None  # type: ignore[assignment]
    learning_rate: Positive = 1e-3
    averaging: Annotated[float, Interval(gt=0, le=1)] = 0.02
    settling_updates: Count = 10_000
    weight_decay: NonNegative = 0.0
    actor_hidden: LayerWidths | None = None
    critics: Count = 2
    bins: Annotated[int, Interval(ge=3, le=1001)] = 51
    actor_learning_rate: Positive | None = None
    actor_stride: Count | None = None
    pretraining_updates: CountOrZero | None = None
    imitation: NonNegative | None = None
    trust_half_life: Count = 15_000
    modes: Annotated[int, Interval(ge=1, le=64)] | None = None
    chunk_length: Annotated[int, Interval(ge=1, le=100)] | None = None
    exploration_std: Annotated[float, Interval(ge=0.02, le=0.4)] | None = None
    noise_correlation: Annotated[float, Interval(ge=0, lt=1)] | None = None
    relabel_share: Share = 0.3


def compute_discount(time_limit: int | None) -> float:
    """Return γ such that the effective horizon is 40% of an episode, from 20 to 100 steps."""
    return min(max(1 - 2.5 / (time_limit or math.inf), 0.95), 0.99)


def is_small_task(spaces: EnvSpaces) -> bool:
    return (
        sum(leaf.size for leaf in (*spaces.observation.leaves, *spaces.action.leaves)) <= _MAX_SMALL_TASK_SIZE
    )


def derive_settings(
    config: HyacConfig, spaces: EnvSpaces, time_limit: int | None, profile: DatasetProfile | None
) -> Any:
    """Return `config` with a value in place of each None. `profile` is None without an offline dataset."""
    is_small, is_short = is_small_task(spaces), (time_limit or math.inf) <= _MAX_SHORT_EPISODE_STEPS
    has_goals = any(leaf.name == ACHIEVED_GOAL for leaf in spaces.observation.leaves)
    derived: dict[str, Any] = {
        "hidden": (64, 64) if is_small else (128, 128),
        # The off-policy bias of a target grows with its length and with the size of the action.
        "n_step": 2 if is_short or _has_large_action(spaces) else 3,
        "updates_per_step": 1.0 if is_small or has_goals else 0.5,
        # A faster actor exploits the critics' errors, unless imitation holds it near the data.
        "actor_learning_rate": config.learning_rate / 2,
        "actor_stride": 2,
        "pretraining_updates": 0,
        "imitation": 0.0,
        "modes": 1,
        "chunk_length": 1,
        "exploration_std": 0.15,
        "noise_correlation": 0.0,
    }
    if profile is not None:
        derived |= {
            "pretraining_updates": 512,
            "imitation": compute_imitation_weight(profile.action_variance),
        }
        if profile.has_demonstrations:
            derived |= {"actor_learning_rate": config.learning_rate, "imitation": 2 * derived["imitation"]}
        if profile.has_only_terminal_rewards:
            # One action barely changes the outcome, so the noise persists over the steps of a target.
            derived |= {"n_step": 6, "noise_correlation": 0.7}
        if profile.position_indices is not None:
            derived |= _TELEOPERATION_SETTINGS | (
                {"pretraining_updates": 6000} if spaces.observation.has_images else {}
            )
    if config.hidden is not None or "actor_hidden" not in derived:
        derived["actor_hidden"] = config.hidden or derived["hidden"]
    resolved: Any = replace(
        config, **{name: value for name, value in derived.items() if getattr(config, name) is None}
    )
    return replace(resolved, n_step=max(resolved.n_step, resolved.chunk_length))


def compute_imitation_weight(action_variance: float) -> float:
    """Return λ: 4 for precise actions, and 0.36 for uniformly random ones, whose variance is ⅓."""
    precision = 0.2 / max(action_variance, 0.05)
    return max(min(precision, precision**2), 0.3)


def compute_pessimism(spaces: EnvSpaces, profile: DatasetProfile | None, has_terminations: bool) -> float:
    """Return the weight of the critics' minimum in the target. The rest is on their mean."""
    if profile is not None and profile.has_demonstrations:
        return 1.0
    if not has_terminations:
        return 0.0
    return 0.5 if _has_large_action(spaces) else 1.0  # The critics disagree more about a large action.


def _has_large_action(spaces: EnvSpaces) -> bool:
    return spaces.action.leaves[0].size > _MAX_SMALL_ACTION_SIZE
