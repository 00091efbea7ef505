"""Agnostic system identification with a tabular model."""

from hybridrl.algorithms.sysid import SysId
from hybridrl.data.dataset import Dataset
from hybridrl.theory import validation
from hybridrl.theory.driver import Trace, create_task_spec, record_trace
from hybridrl.theory.mdp import MDP
from hybridrl.theory.validation import Seed


def system_identification(
    mdp: MDP, log: Dataset | None, rounds: int, *, episodes: int = 1, stationary: bool = False, seed: Seed = 0
) -> Trace:
    """Ross and Bagnell (2012). Each iteration rolls out the current model's optimal policy, then takes

        P̂ = argmax_P  ½ E_log[log P(s′ | s, a)] + ½ E_replay[log P(s′ | s, a)],    π = argmax_π V_P̂^π

    It competes with any policy that the offline dataset covers.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition, or None to learn online only.
        rounds: The number of online iterations.
        episodes: The number of episodes in each iteration.
        stationary: Whether to fit one model for all steps, instead of one for each.
        seed: An integer seed or a NumPy generator.
    """
    config = SysId.Config(
        episodes=validation.validate_integer("episodes", episodes), epsilon=0, stationary=bool(stationary)
    )
    return record_trace(SysId(create_task_spec(mdp), config), mdp, log, rounds, episodes * mdp.horizon, seed)
