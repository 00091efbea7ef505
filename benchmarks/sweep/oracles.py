"""One fit and one prediction of each oracle. The floor is the bare library calls on arrays of that shape."""

import contextlib
import functools
from unittest import mock

import numpy as np

from hybridrl.nets.features import Features
from hybridrl.oracles import latent
from hybridrl.oracles.catalogue import build_oracle
from hybridrl.oracles.oracle import OracleConfig, Regression

from . import datasets
from .networks import estimate_forward_seconds
from .tasks import ACTIONS, DRIFT, MAZE, OBSERVATION_SIZE, STATES
from .timing import Case, measure_seconds

_BASE_ROWS = 5000
_CONFIG = OracleConfig()


def _sample_array(*shape, dtype=np.float32):
    return np.random.default_rng(0).random(shape, dtype)


def _measure_product(rows, inner, columns, dtype=np.float32):
    left, right, out = (
        _sample_array(*shape, dtype=dtype) for shape in ((rows, inner), (inner, columns), (rows, columns))
    )
    return measure_seconds(lambda: np.matmul(left, right, out=out))


def _measure_least_squares(rows, width):
    """For each action, a Gram matrix in double precision and its solve."""
    inputs = _sample_array(max(rows // ACTIONS, width), width, dtype=np.float64)
    return ACTIONS * measure_seconds(
        lambda: np.linalg.solve(inputs.T @ inputs + np.eye(width), inputs[:, 0] @ inputs)
    )


def measure_table_floor(rows):
    cells, weights = (
        np.random.default_rng(0).integers(STATES * ACTIONS, size=rows),
        _sample_array(rows, dtype=float),
    )
    table, states = _sample_array(STATES, ACTIONS, dtype=float), cells // ACTIONS
    return 2 * measure_seconds(lambda: np.bincount(cells, weights)) + measure_seconds(
        lambda: table.take(states, axis=0)
    )


class LatentWork:
    """Counts what the latent oracle is asked to do, since L-BFGS decides how often it evaluates."""

    def __init__(self):
        self.fits = self.rows = self.evaluated_rows = 0

    @contextlib.contextmanager
    def count_calls(self):
        fit, solve = latent.Latent.fit, latent.solve_heads

        def counted_fit(oracle, rows, *rest):
            self.fits, self.rows = self.fits + 1, self.rows + len(rows.targets)
            self.width, self.actions = oracle.width, oracle.spaces.action.count
            return fit(oracle, rows, *rest)

        def counted_solve(features, *rest):
            self.evaluated_rows += len(features)
            return solve(features, *rest)

        with (
            mock.patch.object(latent.Latent, "fit", counted_fit),
            mock.patch.object(latent, "solve_heads", counted_solve),
        ):
            yield self

    def floor(self):
        """Seeding, four passes of k-means, the evaluations and a prediction, for a fit of the mean size."""
        if not self.fits:
            return 0
        rows, states, logits = (
            self.rows // self.fits,
            _CONFIG.latent_states,
            _sample_array(_CONFIG.latent_states, 1),
        )
        logits = logits.repeat(rows, axis=1)
        across, down = _measure_product(states, self.width, rows), _measure_product(states, rows, self.width)
        softmax = across + measure_seconds(lambda: np.exp(logits))
        clustering = (states - 1) * _measure_product(rows, self.width, 1) + 4 * (across + down)
        evaluations = (
            self.evaluated_rows / self.rows * (softmax + _measure_least_squares(rows, states) + down)
        )
        return self.fits * (clustering + evaluations + softmax + _measure_product(rows, states, self.actions))


def _measure_latent_floor(rows, call):
    with LatentWork().count_calls() as work:
        call()
    return work.floor()


def _measure_linear_floor(rows, call):
    return _measure_least_squares(len(rows.inputs), OBSERVATION_SIZE + 1) + _measure_product(
        len(rows.inputs), OBSERVATION_SIZE, ACTIONS, np.float64
    )


def _measure_mlp_floor(rows, call):
    count, hidden = len(rows.inputs), _CONFIG.hidden
    descent = (
        3 * _CONFIG.gradient_steps * 64 * estimate_forward_seconds(OBSERVATION_SIZE, hidden, hidden, ACTIONS)
    )
    trunk = _measure_product(count, OBSERVATION_SIZE, hidden) + _measure_product(count, hidden, hidden)
    return (
        descent
        + 2 * trunk
        + _measure_least_squares(count, hidden + 1)
        + _measure_product(count, hidden, ACTIONS)
    )


def _measure_scikit_learn(kind, rows):
    """One regressor for each action."""
    parts = [(rows.inputs[indices], rows.targets[indices]) for indices in rows.group_rows_by_action(ACTIONS)]
    return measure_seconds(lambda: [kind().fit(*part).predict(rows.inputs) for part in parts])


def _measure_trees_floor(rows, call):
    from sklearn.ensemble import ExtraTreesRegressor

    return _measure_scikit_learn(lambda: ExtraTreesRegressor(10, min_samples_leaf=2), rows)


def _measure_ridge_peer(rows):
    from sklearn.linear_model import Ridge

    return "scikit-learn", _measure_scikit_learn(lambda: Ridge(_CONFIG.ridge), rows)


def _create_case(name, env, floor, peer, scale):
    dataset, rng = datasets.build_dataset(env, _BASE_ROWS * scale), np.random.default_rng(0)
    transitions = dataset.table.take(slice(None))
    features = Features.fit(dataset.spaces.observation, transitions.observations)
    oracle, weights = (
        build_oracle(dataset.spaces, features, OracleConfig(name)),
        np.full(len(dataset), 1 / len(dataset)),
    )
    targets = (transitions.rewards - transitions.rewards.min()) / np.ptp(transitions.rewards).astype(float)
    rows = Regression(oracle.encode(transitions.observations), transitions.actions, targets, weights)

    def call():
        return oracle.predict(oracle.fit(rows, None, rng), rows.inputs)

    return Case(f"{len(dataset):,} rows", call, lambda _: floor(rows, call), peer and (lambda *_: peer(rows)))


ORACLES = {
    name: functools.partial(_create_case, name, *rest)
    for name, *rest in [
        ("tabular", MAZE, lambda rows, call: measure_table_floor(len(rows.inputs)), None),
        ("linear", DRIFT, _measure_linear_floor, _measure_ridge_peer),
        ("latent", DRIFT, _measure_latent_floor, None),
        ("mlp", DRIFT, _measure_mlp_floor, None),
        ("trees", DRIFT, _measure_trees_floor, None),
    ]
}
