"""The theory of hybrid RL, computed exactly on small MDPs. See docs/theory.md.

Functions f, policies π and distributions ν are arrays indexed [h, s, a]. Nothing here imports JAX.
"""

from hybridrl.theory.bounds import (
    Potential,
    Split,
    elliptical_potential,
    regret,
    regret_bound,
    split_suboptimality,
    squared_bellman_error,
)
from hybridrl.theory.classes import Finite, Linear, Tabular
from hybridrl.theory.coverage import (
    LinearCoverage,
    best_covered_policy,
    density_ratio,
    hybrid_transfer_coefficient,
    linear_coverage,
    partial_concentrability,
    transfer_coefficient,
)
from hybridrl.theory.datasets import empirical_distribution, sample_log
from hybridrl.theory.driver import Trace
from hybridrl.theory.environment import MDPEnv, from_gymnasium, policy_table
from hybridrl.theory.generators import linear_mdp, lock_mdp, low_rank_mdp, random_mdp
from hybridrl.theory.linear_system import LinearSystem
from hybridrl.theory.mdp import MDP, epsilon_greedy, greedy
from hybridrl.theory.methods.bilinear_ucb import bilinear_ucb
from hybridrl.theory.methods.cpi import cpi
from hybridrl.theory.methods.finetuning import policy_finetuning
from hybridrl.theory.methods.ftpedel import ftpedel
from hybridrl.theory.methods.generative_fqi import generative_fqi
from hybridrl.theory.methods.hyq import hyq
from hybridrl.theory.methods.imitation import cloning, dagger
from hybridrl.theory.methods.linear_sysid import linear_system_identification
from hybridrl.theory.methods.pevi import pevi
from hybridrl.theory.methods.psdp import psdp
from hybridrl.theory.methods.reward_agnostic import reward_agnostic_finetuning
from hybridrl.theory.methods.sysid import system_identification
from hybridrl.theory.methods.version_space import model_based_pessimism, model_free_pessimism
from hybridrl.theory.offline_to_online import offline_to_online_coefficient
from hybridrl.theory.structure import bellman_error_matrices, bellman_rank, inherent_bellman_error

__all__ = [
    "MDP",
    "Finite",
    "Linear",
    "LinearCoverage",
    "LinearSystem",
    "MDPEnv",
    "Potential",
    "Split",
    "Tabular",
    "Trace",
    "bellman_error_matrices",
    "bellman_rank",
    "best_covered_policy",
    "bilinear_ucb",
    "cloning",
    "cpi",
    "dagger",
    "density_ratio",
    "elliptical_potential",
    "empirical_distribution",
    "epsilon_greedy",
    "from_gymnasium",
    "ftpedel",
    "generative_fqi",
    "greedy",
    "hybrid_transfer_coefficient",
    "hyq",
    "inherent_bellman_error",
    "linear_coverage",
    "linear_mdp",
    "linear_system_identification",
    "lock_mdp",
    "low_rank_mdp",
    "model_based_pessimism",
    "model_free_pessimism",
    "offline_to_online_coefficient",
    "partial_concentrability",
    "pevi",
    "policy_finetuning",
    "policy_table",
    "psdp",
    "random_mdp",
    "regret",
    "regret_bound",
    "reward_agnostic_finetuning",
    "sample_log",
    "split_suboptimality",
    "squared_bellman_error",
    "system_identification",
    "transfer_coefficient",
]
