"""f(s, ·) is a network with two hidden layers. Adam trains it, and its last layer is then solved exactly."""

import numpy as np

from hybridrl.core.spaces import nest_leaves
from hybridrl.nets import layers
from hybridrl.nets.layers import Array, Layer
from hybridrl.nets.targets import value_of
from hybridrl.oracles.oracle import Arrays, Oracle, Regression
from hybridrl.oracles.ridge import solve_heads

MlpParams = dict[str, Layer]

_BATCH_SIZE = 64
_HEAD_RIDGE = 30.0  # Measured in rows. The penalty is centered on the head that Adam fitted.


class Mlp(Oracle):
    name = "mlp"

    def fit(
        self, regression: Regression, initial_model: MlpParams | None, rng: np.random.Generator
    ) -> MlpParams:
        # Imported here so that loading a saved policy does not import JAX.
        from hybridrl.nets.optimization import minimize_loss

        hidden_width, action_count = self.config.hidden, self.spaces.action.count
        mean, std = regression.compute_target_moments()
        regression = regression._replace(targets=(regression.targets - mean) / std)
        params = initial_model or {
            "first": layers.init(rng, self.width, hidden_width),
            "second": layers.init(rng, hidden_width, hidden_width),
            "head": layers.init(rng, hidden_width, action_count, gain=0),
        }
        # The shape of the minibatches does not depend on the row count, so there is one compilation.
        indices = rng.choice(
            len(regression.weights), (self.config.gradient_steps, _BATCH_SIZE), p=regression.weights
        )
        batches = (
            regression.inputs[indices],
            regression.actions[indices],
            regression.targets[indices].astype(np.float32),
        )
        params = {name: params[name] for name in ("first", "second", "head")}
        learning_rates = np.full(self.config.gradient_steps, self.config.learning_rate, np.float32)
        fitted, _ = minimize_loss(_compute_loss, params, batches, learning_rates, 0.0)
        params = {name: {key: np.asarray(layer[key]) for key in layer} for name, layer in fitted.items()}

        features = np.pad(
            _apply_hidden_layers(params, regression.inputs), ((0, 0), (0, 1)), constant_values=1
        )
        prior = np.vstack([params["head"]["weight"], params["head"]["bias"]])
        heads = solve_heads(features, regression, prior, _HEAD_RIDGE) * std
        heads[-1] += mean
        heads *= np.isin(np.arange(action_count), regression.actions)
        return params | {"output": {"weight": np.float32(heads[:-1]), "bias": np.float32(heads[-1])}}

    def predict(self, model: MlpParams, inputs: np.ndarray) -> np.ndarray:
        return layers.dense(model["output"], _apply_hidden_layers(model, inputs))

    def export(self, model: MlpParams) -> Arrays:
        return {f"{name}.{key}": array for name, layer in model.items() for key, array in layer.items()}

    def restore(self, arrays: Arrays) -> MlpParams:
        return nest_leaves({tuple(name.split(".")): array for name, array in arrays.items()})


def _apply_hidden_layers(params: MlpParams, inputs: Array) -> Array:
    for name in ("first", "second"):
        inputs = layers.relu(layers.dense(params[name], inputs))
    return inputs


def _compute_loss(params: MlpParams, minibatch: tuple[Array, Array, Array]) -> tuple[Array, None]:
    inputs, actions, targets = minibatch
    values = layers.dense(params["head"], _apply_hidden_layers(params, inputs))
    return ((value_of(values, actions) - targets) ** 2).mean(), None
