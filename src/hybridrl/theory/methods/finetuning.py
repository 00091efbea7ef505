"""Tabular policy fine-tuning."""

from hybridrl.algorithms.hoovi import Hoovi
from hybridrl.data.dataset import Dataset
from hybridrl.theory import validation
from hybridrl.theory.driver import Trace, create_task_spec, record_trace
from hybridrl.theory.mdp import MDP
from hybridrl.theory.validation import Seed


def policy_finetuning(
    mdp: MDP,
    log: Dataset | None,
    rounds: int,
    *,
    switch_step: int | None = None,
    episodes: int = 1,
    penalty: float = Hoovi.Config.penalty,
    seed: Seed = 0,
) -> Trace:
    """HOOVI, from Xie, Jiang, Wang, Xiong and Bai, "Policy Finetuning" (2021).

    Episodes follow the offline dataset's policy before step h*, and from there an upper confidence bound on
    Q*. The returned policy is greedy on a lower bound. The dataset must cover π* only before h*. As in the
    paper, the learner is given the largest absolute reward.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition, or None to learn online only.
        rounds: The number of online iterations.
        switch_step: The step h*, from 0 to H. The default is H/2.
        episodes: The number of episodes in each iteration.
        penalty: The multiplier of the confidence widths.
        seed: An integer seed or a NumPy generator.
    """
    config = Hoovi.Config(
        switch_step=None
        if switch_step is None
        else validation.validate_integer("switch_step", switch_step, 0),
        episodes=validation.validate_integer("episodes", episodes),
        penalty=validation.validate_number("penalty", penalty, 0, 1e9),
        max_reward=float(abs(mdp.rewards).max()) or 1,
    )
    return record_trace(Hoovi(create_task_spec(mdp), config), mdp, log, rounds, episodes * mdp.horizon, seed)
