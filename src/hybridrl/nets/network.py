"""The `Network` interface, the registry of users' networks, and the architecture that a config selects.

Every model is `head(torso(encoder(observations)))`. The settings `encoder` and `network` replace the encoder
and the torso with registered networks. The head is always a built-in linear layer, so that a learner can size
and rescale it. A file stores only a network's name, never a module to import.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from annotated_types import MinLen

from hybridrl.core.errors import InputError
from hybridrl.core.plugins import import_plugins
from hybridrl.core.settings import Count
from hybridrl.core.spaces import EnvSpaces, Space
from hybridrl.nets import layers
from hybridrl.nets.encoder import Weights, apply_hidden, embed, init_embedding, init_hidden
from hybridrl.nets.features import Features, encode
from hybridrl.nets.layers import Array, Layer
from hybridrl.nets.storage import pack_weights, unpack_weights


class Network(Protocol):
    """A pure function from parameters and a batch of inputs to one feature vector for each row.

    As a torso, its `inputs` are a float32 array (rows, size). As an encoder, they are a dict of the
    observation's normalized parts: an image keeps its shape, and any other part is (rows, size).
    """

    def init(self, rng: np.random.Generator, inputs: Any) -> Any:
        """Return new parameters, as any JAX pytree. Its arrays are trained and saved by tree path.

        Args:
            rng: The only source of randomness.
            inputs: An example batch, for its shapes.
        """

    def apply(self, params: Any, inputs: Any) -> Array:
        """Return features with shape (rows, size).

        Args:
            params: A pytree like the result of `init`.
            inputs: A batch. Arrays are JAX tracers during training, and NumPy arrays when a policy acts.
        """


class _Template(NamedTuple):
    """The structure of a network's parameters, without the arrays."""

    treedef: Any
    leaves: dict[str, Any]  # By tree path. Arrays are None; other leaves, such as functions, are kept.
    shapes: dict[str, tuple[int, ...]]  # Of the arrays, by tree path.


@dataclass(frozen=True, eq=False)
class _RegisteredNetwork:
    """Adapts a `Network` to parameters that are a flat dict of float32 arrays, keyed by tree path."""

    name: str
    network: Network
    templates: dict[Any, _Template] = field(default_factory=dict)  # By input shapes.

    def init(self, rng: np.random.Generator, inputs: Any) -> tuple[Layer, int]:
        arrays = {path: np.asarray(array, np.float32) for path, array in self._init(rng, inputs).items()}
        return arrays, self.apply(arrays, inputs).shape[1]

    def apply(self, arrays: Layer, inputs: Any) -> Array:
        if (input_shapes := _get_input_shapes(inputs)) not in self.templates:
            self._init(np.random.default_rng(0), _create_zero_inputs(inputs))
        template = self.templates[input_shapes]
        if (shapes := {path: array.shape for path, array in arrays.items()}) != template.shapes:
            path = min(shapes.items() ^ template.shapes.items())[0]
            raise InputError(
                f"The network registered as {self.name!r} does not match the saved parameters: {path!r} has "
                f"shape {template.shapes.get(path)} in the network and {shapes.get(path)} in the parameters."
            )
        outputs = self.network.apply(template.treedef.unflatten((template.leaves | arrays).values()), inputs)
        example = next(iter(inputs.values())) if isinstance(inputs, dict) else inputs
        shape: Any = getattr(outputs, "shape", ())
        if len(shape) != 2 or shape[0] != example.shape[0]:
            raise InputError(
                f"The network {self.name!r} must return an array of shape (rows, size), but returned a "
                f"{type(outputs).__name__} of shape {shape} for {example.shape[0]} rows."
            )
        is_numpy = all(isinstance(array, np.ndarray) for array in (example, *arrays.values()))
        return np.asarray(outputs) if is_numpy else outputs

    def _init(self, rng: np.random.Generator, inputs: Any) -> Layer:
        import jax  # Only a policy with a registered network needs JAX to act.

        entries, treedef = jax.tree.flatten_with_path(self.network.init(rng, inputs))
        leaves = {jax.tree_util.keystr(path): leaf for path, leaf in entries}
        arrays = {path: leaf for path, leaf in leaves.items() if hasattr(leaf, "dtype")}
        for path, array in arrays.items():
            if not jax.dtypes.issubdtype(array.dtype, np.floating):
                raise InputError(
                    f"Every array in the parameters of the network {self.name!r} is trained, so it must be "
                    f"floating point, but {path} has dtype {array.dtype}."
                )
        shapes = {path: array.shape for path, array in arrays.items()}
        self.templates[_get_input_shapes(inputs)] = _Template(treedef, leaves | dict.fromkeys(arrays), shapes)
        return arrays


_registered_networks: dict[str, _RegisteredNetwork] = {}


def register_network(name: str, network: Network) -> None:
    """Make `network` available in this process, as the setting `network=name` or `encoder=name`.

    Resuming the run and loading its policy need the same registration: import the registering module, or
    name it in `HYBRIDRL_PLUGINS`.

    Args:
        name: Lower-case letters, digits and hyphens. Registering a name again replaces its network.
        network: An object with the methods `init(rng, inputs)` and `apply(params, inputs)`.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9-]*", name)):
        raise InputError(f"A network's name must be lower-case letters, digits and hyphens, not {name!r}.")
    has_methods = all(callable(getattr(network, method, None)) for method in ("init", "apply"))
    if isinstance(network, type) or not has_methods:
        raise InputError(f"network must be an instance with the methods init and apply, not {network!r}.")
    _registered_networks[name] = _RegisteredNetwork(name, network)


def _get_registered_network(name: str | None) -> _RegisteredNetwork | None:
    if name is None:
        return None
    if name not in _registered_networks:
        import_plugins()
    if name not in _registered_networks:
        raise InputError(
            f"Unknown network {name!r}. Import the module that calls hybridrl.register_network for it, or "
            f"set HYBRIDRL_PLUGINS to that module. Registered: {', '.join(_registered_networks) or 'none'}."
        )
    return _registered_networks[name]


def _get_input_shapes(inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return frozenset((name, part.shape[1:]) for name, part in inputs.items())
    return inputs.shape[1:]


def _create_zero_inputs(inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return {name: _create_zero_inputs(part) for name, part in inputs.items()}
    return np.zeros((2, *inputs.shape[1:]), np.float32)


@dataclass(frozen=True)
class Architecture:
    """The torso and the encoder of a model. Its weights hold a registered network's under one key.

    Args:
        network: The name of the registered torso, or None for the built-in LayerNorm MLP.
        encoder: The name of the registered encoder, or None for the built-in convolutions and concatenation.
    """

    network: str | None = None
    encoder: str | None = None
    # These take part in equality, so that registering a name again compiles the update again.
    _torso: _RegisteredNetwork | None = field(init=False, repr=False)
    _encoder: _RegisteredNetwork | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_torso", _get_registered_network(self.network))
        object.__setattr__(self, "_encoder", _get_registered_network(self.encoder))

    def init_encoder(self, rng: np.random.Generator, space: Space, is_large: bool) -> tuple[Weights, int]:
        """Return the encoder's weights and output size. `is_large` applies to the built-in encoder."""
        if self._encoder is None:
            return init_embedding(rng, space, is_large)
        params, size = self._encoder.init(
            rng, _normalize(space, Features.fit(space, None), space.create_zeros(2))
        )
        return {"encoder": params}, size

    def apply_encoder(
        self, weights: Weights, space: Space, features: Features, observations: Mapping[str, Array]
    ) -> Array:
        if self._encoder is None:
            return embed(weights, space, features, observations)
        return self._encoder.apply(weights.get("encoder", {}), _normalize(space, features, observations))

    def init_torso(
        self, rng: np.random.Generator, input_size: int, hidden: tuple[int, ...], name: str = "hidden"
    ) -> tuple[Weights, int]:
        """Return the weights and output size of the torso `name`. `hidden` applies to the built-in MLP."""
        if self._torso is None:
            return init_hidden(rng, input_size, hidden, name), hidden[-1]
        params, size = self._torso.init(rng, np.zeros((2, input_size), np.float32))
        return {name: params}, size

    def apply_torso(self, weights: Weights, inputs: Array, name: str = "hidden") -> Array:
        if self._torso is None:
            return apply_hidden(weights, inputs, name)
        return self._torso.apply(weights.get(name, {}), inputs)

    def apply_ensemble(self, weights: Weights, inputs: Array, name: str) -> Array:
        """Apply torsos whose weights are stacked on a first axis. `inputs` may have that axis too."""
        if self._torso is None:
            return apply_hidden(weights, inputs, name)  # Its matrix products broadcast.
        import jax

        in_axes = 0, 0 if inputs.ndim == 3 else None
        return jax.vmap(self._torso.apply, in_axes)(weights[name], jax.numpy.asarray(inputs))

    def init_model(
        self,
        rng: np.random.Generator,
        space: Space,
        output_size: int,
        hidden: tuple[int, ...],
        is_large: bool,
    ) -> Weights:
        """Return the weights of an encoder, one torso and a linear layer named "head"."""
        encoder, embedding_size = self.init_encoder(rng, space, is_large)
        torso, feature_size = self.init_torso(rng, embedding_size, hidden)
        return encoder | torso | {"head": layers.init(rng, feature_size, output_size, gain=0.01)}

    def apply_model(
        self, weights: Weights, space: Space, features: Features, observations: Mapping[str, Array]
    ) -> Array:
        embedded = self.apply_encoder(weights, space, features, observations)
        return layers.dense(weights["head"], self.apply_torso(weights, embedded))


BUILT_IN = Architecture()


def _normalize(space: Space, features: Features, observations: Mapping[str, Array]) -> dict[str, Array]:
    return {part.name: encode(part, features, observations[part.name]) for part in space.leaves}


@dataclass(frozen=True)
class NetworkConfig:
    """The settings that choose a model.

    Args:
        hidden: The layer widths of the built-in torso.
        large_encoder: Whether the built-in encoder has overlapping kernels and twice the channels, for a GPU.
        network: The name of a registered `Network` that replaces the built-in torso.
        encoder: The name of a registered `Network` that replaces the built-in encoder.
    """

    hidden: Annotated[tuple[Count, ...], MinLen(1)] = (64, 64)
    large_encoder: bool = False
    network: str | None = None
    encoder: str | None = None

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.network, self.encoder)


@dataclass(frozen=True)
class NetworkPolicy:
    """The base of the storable policies that are one model.

    Args:
        spaces: The observation and action spaces.
        features: The observation normalizer.
        weights: The model's parameters.
        architecture: The torso and encoder that `weights` belong to.
    """

    torso_name: ClassVar[str] = "hidden"

    spaces: EnvSpaces
    features: Features
    weights: Weights
    architecture: Architecture = field(default=BUILT_IN, kw_only=True)

    def embed(self, observations: Mapping[str, Array]) -> Array:
        """Return the input of the torso."""
        return self.architecture.apply_encoder(
            self.weights, self.spaces.observation, self.features, observations
        )

    def compute_hidden_features(self, observations: Mapping[str, Array]) -> Array:
        """Return the input of the head."""
        return self.architecture.apply_torso(self.weights, self.embed(observations), self.torso_name)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        names = {"network": self.architecture.network, "encoder": self.architecture.encoder}
        return {key: name for key, name in names.items() if name}, pack_weights(self.features, self.weights)

    @classmethod
    def restore(
        cls, spaces: EnvSpaces, settings: dict[str, Any], arrays: dict[str, np.ndarray], **fields: Any
    ) -> Self:
        architecture = Architecture(settings.get("network"), settings.get("encoder"))
        policy = cls(spaces, *unpack_weights(arrays), architecture=architecture, **fields)
        # A mismatch fails now, not when acting.
        policy.compute_hidden_features(spaces.observation.create_zeros(1))
        return policy
