"""Each oracle's least-squares fit, input validation and serialization."""

import os
import subprocess
import sys

import numpy as np
import pytest
from algorithms.hyq_support import make_policy_input
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from threadpoolctl import threadpool_limits

from hybridrl import InputError, SavedPolicy, load_policy
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets.features import Features
from hybridrl.oracles import latent, scikit_files
from hybridrl.oracles.catalogue import build_oracle
from hybridrl.oracles.oracle import OracleConfig, Regression
from hybridrl.oracles.policy import QFunction, StepwiseQPolicy
from hybridrl.oracles.tabular import find_unique

PLANE = Box(-1, 1, (2,))
REGRESSORS = [
    RandomForestRegressor(10),
    GradientBoostingRegressor(n_estimators=40),
    HistGradientBoostingRegressor(max_iter=40),
    make_pipeline(PolynomialFeatures(4), Ridge(0.01)),
    GaussianProcessRegressor(alpha=0.01, optimizer=None),  # It has no sample_weight.
]


@pytest.fixture(scope="module", autouse=True)
def limit_threads():
    """On a busy machine, OpenMP's spinning threads take ten times as long as these small fits."""
    with threadpool_limits(1):
        yield


def make_oracle(oracle, space=PLANE, **settings):
    spaces = describe_spaces(space, Discrete(2))
    return build_oracle(spaces, Features.fit(spaces.observation, None), OracleConfig(oracle, **settings))


def compute_quadratic_targets(points):
    """One column for each action. Neither is close to linear."""
    return np.column_stack([(points**2).sum(1) / 2, (1 + points.prod(1)) / 2])


def fit_quadratic(oracle, count=1000):
    rng = np.random.default_rng(0)
    points, actions = rng.uniform(-1, 1, (count, 2)).astype(np.float32), rng.integers(2, size=count)
    targets = compute_quadratic_targets(points)[np.arange(count), actions]
    return oracle.fit(Regression(points, actions, targets, np.full(count, 1 / count)), None, rng)


def compute_unexplained_variance(oracle):
    """Return the fraction of the variance that the fit does not explain, on held-out points."""
    points = np.random.default_rng(1).uniform(-1, 1, (500, 2)).astype(np.float32)
    errors = oracle.predict(fit_quadratic(oracle), points) - compute_quadratic_targets(points)
    return (errors**2).mean() / compute_quadratic_targets(points).var(0).mean()


def test_linear_is_weighted_least_squares():
    rng = np.random.default_rng(0)
    points, actions, targets = rng.normal(size=(80, 2)), rng.integers(2, size=80), rng.random(80)
    weights = rng.dirichlet(np.ones(80))
    oracle = make_oracle("linear")
    fitted = oracle.predict(oracle.fit(Regression(points, actions, targets, weights), None, rng), points)
    design, sqrt_weights = np.column_stack([points, np.ones(80)]), np.sqrt(weights)
    for action in (0, 1):
        is_selected = actions == action
        solution = np.linalg.lstsq(
            (design * sqrt_weights[:, None])[is_selected], (targets * sqrt_weights)[is_selected]
        )[0]
        np.testing.assert_allclose(fitted[:, action], design @ solution, atol=1e-6)


@pytest.mark.parametrize("name", ["latent", "mlp", "trees", *REGRESSORS], ids=str)
@pytest.mark.slow
def test_a_nonlinear_oracle_fits_a_quadratic(name):
    assert compute_unexplained_variance(make_oracle(name)) < 0.25


def test_the_linear_oracle_cannot_fit_a_quadratic():
    assert compute_unexplained_variance(make_oracle("linear")) > 0.9


def test_latent_refinement_lowers_the_error_of_its_clustering(monkeypatch):
    refined = compute_unexplained_variance(make_oracle("latent", latent_states=6))
    monkeypatch.setattr(latent, "_MAX_EVALUATIONS", 0)
    assert refined < 0.8 * compute_unexplained_variance(make_oracle("latent", latent_states=6))


@pytest.mark.slow
def test_latent_separates_rare_states_that_the_targets_alone_would_merge():
    """States 0 and 1 only ever take their own rewarded action, so one row of the table would fit both."""
    rng = np.random.default_rng(0)

    def observe(states):
        return (np.eye(3, 64)[states] + rng.normal(0, 0.1, (len(states), 64))).astype(np.float32)

    states = np.repeat([0, 1, 2], [40, 40, 3000])
    actions = np.where(states < 2, states, rng.integers(2, size=len(states)))
    regression = Regression(observe(states), actions, 1.0 * (states < 2), np.full(3080, 1 / 3080))
    oracle, test_states = make_oracle("latent", Box(-9, 9, (64,))), np.repeat([0, 1], 500)
    assert (
        oracle.predict(oracle.fit(regression, None, rng), observe(test_states)).argmax(1) == test_states
    ).all()


def test_tabular_gives_every_state_of_a_nested_space_a_unique_index():
    oracle = make_oracle("tabular", Dict(a=MultiDiscrete([2, 3], start=[-1, 4]), b=MultiBinary(1)))
    grid = np.array(list(np.ndindex(2, 3, 2)))
    assert oracle.encode({"a": grid[:, :2] + [-1, 4], "b": grid[:, 2:]}).tolist() == list(range(12))


@pytest.mark.parametrize(
    ("space", "name"),
    [(Discrete(10**6), "tabular"), (MultiBinary(3), "tabular"), (MultiBinary(30), "mlp"), (PLANE, "latent")],
)
def test_the_default_oracle_follows_from_the_space(space, name):
    assert make_oracle(None, space).name == name


@pytest.mark.parametrize(
    ("oracle", "space", "message"),
    [
        ("tabular", PLANE, "hold a Box"),
        ("tabular", MultiBinary(70), "at most 2\\^62 states"),
        ("linear", Discrete(5000), "at most 4,096 inputs"),
        ("forest", PLANE, "Choose from"),
        (3, PLANE, "not a working"),
        (LogisticRegression(), PLANE, "not a working"),
        (SVR(), PLANE, "SVR cannot be saved"),
        (KNeighborsRegressor(), PLANE, "cannot be saved"),
        (make_pipeline(PolynomialFeatures(), DecisionTreeRegressor()), PLANE, "cannot be saved"),
    ],
    ids=str,
)
def test_an_unsupported_oracle_is_rejected_before_training(oracle, space, message):
    with pytest.raises(InputError, match=message):
        make_oracle(oracle, space)


def save_policy(name, path):
    oracle = make_oracle(name)
    function = QFunction(fit_quadratic(oracle, 100), -2.0, 7.0)
    policy = StepwiseQPolicy(oracle.spaces, oracle, (function, None, function._replace(low=1.0)))
    SavedPolicy(policy).save(path)
    return policy


@pytest.mark.parametrize("name", ["linear", "latent", "mlp", "trees", *REGRESSORS], ids=str)
@pytest.mark.slow
def test_a_saved_policy_gives_the_same_values(name, tmp_path):
    policy = save_policy(name, tmp_path / "policy")
    points = np.random.default_rng(1).uniform(-1, 1, (30, 2))
    mixed_steps = make_policy_input(points)._replace(steps=np.arange(30) % 4)
    loaded = load_policy(tmp_path / "policy").model
    np.testing.assert_allclose(loaded.values(mixed_steps), policy.values(mixed_steps), rtol=1e-6)


@pytest.mark.slow
def test_loading_and_acting_import_neither_jax_nor_scipy(tmp_path):
    for name in ("latent", "mlp"):
        save_policy(name, tmp_path / name)
    script = (
        "import hybridrl, sys; [hybridrl.load_policy(path).act([0, 0]) for path in sys.argv[1:]];"
        "print({'jax', 'scipy', 'sklearn'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *tmp_path.iterdir()], text=True)
    assert output.strip() == "set()"


def test_a_policy_whose_arrays_have_the_wrong_shape_is_rejected_on_loading(tmp_path):
    oracle = make_oracle("linear")
    function = QFunction({"weight": np.zeros((5, 2)), "bias": np.zeros(2)}, 0.0, 1.0)
    SavedPolicy(StepwiseQPolicy(oracle.spaces, oracle, (function,))).save(tmp_path / "policy")
    with pytest.raises(InputError, match="damaged"):
        load_policy(tmp_path / "policy")


@pytest.mark.parametrize(("field", "value"), [("left", 10**6), ("right", 0), ("feature", 2)])
@pytest.mark.parametrize("regressor", [DecisionTreeRegressor(), HistGradientBoostingRegressor(max_iter=2)])
def test_a_tree_that_points_out_of_bounds_or_loops_is_rejected(regressor, field, value):
    model = fit_quadratic(make_oracle(regressor), 200)
    assert len(scikit_files.loads(scikit_files.dumps(model), 2)) == 2
    if isinstance(regressor, DecisionTreeRegressor):
        getattr(model[0].tree_, field if field == "feature" else f"children_{field}")[0] = value
    else:
        model[0]._predictors[0][0].nodes["feature_idx" if field == "feature" else field][0] = value
    with pytest.raises(InputError, match="damaged"):
        scikit_files.loads(scikit_files.dumps(model), 2)


def test_a_file_that_names_a_function_is_rejected():
    with pytest.raises(InputError, match="getcwd"):
        scikit_files.loads(scikit_files.dumps([os.getcwd]), 2)


@pytest.mark.parametrize("numbers", [[], [5, 0, 5, 2], [2**40, 3, 3], [-1, 4, -1]])
def test_find_unique_equals_numpy_unique(numbers):
    numbers = np.array(numbers, np.int64)
    for actual, expected in zip(find_unique(numbers), np.unique(numbers, return_inverse=True), strict=True):
        assert actual.tolist() == expected.tolist()
