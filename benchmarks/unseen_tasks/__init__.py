"""The tasks of unseen.py.

Each module has `KIND`, `make_env()`, and `select_action(observation, rng)`: the suboptimal scripted policy
that generates half of its mixed dataset.
"""
