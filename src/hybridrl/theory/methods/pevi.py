"""Pessimistic value iteration, tabular and linear."""

from hybridrl.algorithms.pevi import Pevi
from hybridrl.data.dataset import Dataset
from hybridrl.theory import datasets, validation
from hybridrl.theory.classes import TABULAR, Linear, Tabular
from hybridrl.theory.driver import Trace, create_task_spec, record_trace
from hybridrl.theory.mdp import MDP
from hybridrl.theory.methods.hyq import HyQWithOracle
from hybridrl.theory.regression import create_oracle


def pevi(
    mdp: MDP,
    log: Dataset,
    *,
    function_class: Tabular | Linear = TABULAR,
    penalty: float = Pevi.Config.penalty,
) -> Trace:
    """Jin, Yang and Wang, "Is Pessimism Provably Efficient for Offline RL?" (2021). Offline, from f_H = 0:

        f_h = max{ (the regression of r + max_a′ f_h+1(s′, a′)) − Γ_h,  0 }

    In units of the range of that step's targets, Γ is β ‖φ‖_Λ⁻¹ for a linear class and β (σ / √n + 1 / n) for
    a table. It competes with any policy that the offline dataset covers.

    Args:
        mdp: The MDP.
        log: The offline dataset, with a step index for each transition.
        function_class: The class ℱ to regress in: `Tabular()` or a `Linear`.
        penalty: The multiplier β of the confidence width Γ.
    """
    penalty = validation.validate_number("penalty", penalty, 0, 1e9)
    learner = (
        Pevi(create_task_spec(mdp), Pevi.Config(penalty=penalty))
        if isinstance(function_class, Tabular)
        else HyQWithOracle(mdp, create_oracle(mdp, function_class, penalty))
    )
    return record_trace(learner, mdp, datasets.validate_dataset(log), rounds=0, iteration_steps=0, seed=0)
