"""Choose between the two actor-critics for `algo="auto"`."""

from collections.abc import Collection

from hybridrl.algorithms.exploration.bonus import BonusConfig
from hybridrl.algorithms.hyac.config import HyacConfig, is_small_task
from hybridrl.algorithms.hyac.profile import has_position_control
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.rlpd import RlpdConfig
from hybridrl.core.settings import get_setting_names
from hybridrl.core.transitions import TransitionTable


def choose_actor_critic(
    problem: TaskSpec, setting_names: Collection[str], tables: Collection[TransitionTable]
) -> str:
    """Return "deep-hyac", except on small tasks, which "rlpd" solves in a fraction of its time."""
    hyac_names = set(get_setting_names(HyacConfig))
    rlpd_names = {"preset", *get_setting_names(BonusConfig), *get_setting_names(RlpdConfig)}
    if (rlpd_names - hyac_names).intersection(setting_names):
        return "rlpd"
    if (hyac_names - rlpd_names).intersection(setting_names) or not is_small_task(problem.spaces):
        return "deep-hyac"
    return "deep-hyac" if any(has_position_control(table, problem.spaces) for table in tables) else "rlpd"
