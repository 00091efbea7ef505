"""f(·, a) is a scikit-learn regressor, one for each action. The default is extremely randomized trees."""

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from hybridrl.core.errors import InputError, RunError
from hybridrl.oracles import scikit_files
from hybridrl.oracles.oracle import Arrays, Oracle, Regression

Regressors = list[BaseEstimator | float]  # An action whose targets are all equal stores only that value.


class Scikit(Oracle):
    name = "trees"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.config.oracle, str):
            return
        # A trial fit checks before training that the user's regressor works and can be saved.
        rng = np.random.default_rng(0)
        inputs, targets = rng.random((50, self.width), np.float32), rng.random(50)
        try:
            trial_arrays = self.export([self._fit_regressor(inputs, targets, np.ones(50), rng)])
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The oracle is not a working scikit-learn regressor: {error}") from error
        self.restore(trial_arrays)

    def fit(
        self, regression: Regression, initial_model: Regressors | None, rng: np.random.Generator
    ) -> Regressors:
        weights = regression.weights * len(regression.weights)  # Regularization assumes a mean weight of 1.
        try:
            return [
                self._fit_regressor(
                    regression.inputs[indices], regression.targets[indices], weights[indices], rng
                )
                for indices in regression.group_rows_by_action(self.spaces.action.count)
            ]
        except ValueError as error:
            raise RunError(
                f"The regressor failed on the rows of one action and time step: {error}"
            ) from error

    def predict(self, model: Regressors, inputs: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [
                np.full(len(inputs), regressor) if isinstance(regressor, float) else regressor.predict(inputs)
                for regressor in model
            ]
        )

    def export(self, model: Regressors) -> Arrays:
        return {"skops": np.frombuffer(scikit_files.dumps(model), np.uint8)}

    def restore(self, arrays: Arrays) -> Regressors:
        return scikit_files.loads(arrays["skops"].tobytes(), self.width)

    def _fit_regressor(
        self, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> BaseEstimator | float:
        if len(np.unique(targets)) < 2:
            return float(targets.max(initial=0))
        prototype = self.config.oracle
        regressor = (
            ExtraTreesRegressor(10, min_samples_leaf=2) if isinstance(prototype, str) else clone(prototype)
        )
        seed_parameters = [name for name in regressor.get_params() if name.endswith("random_state")]
        regressor.set_params(**{name: int(rng.integers(2**31)) for name in seed_parameters})
        name, final_estimator = regressor.steps[-1] if isinstance(regressor, Pipeline) else (None, regressor)
        if has_fit_parameter(final_estimator, "sample_weight"):
            return regressor.fit(
                inputs, targets, **{f"{name}__sample_weight" if name else "sample_weight": weights}
            )
        indices = rng.choice(len(weights), len(weights), p=weights / weights.sum())
        return regressor.fit(inputs[indices], targets[indices])
