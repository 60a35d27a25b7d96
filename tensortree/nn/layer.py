"""The base classes of layers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from tensortree.errors import TensortreeError
from tensortree.nn.apply_methods import call_apply, derive_apply, with_scope
from tensortree.nn.context import ApplyContext, LayerOutput
from tensortree.tree.leaves import PyTree


class LayerTraits(NamedTuple):
    """Static properties of a layer. A container has each trait that any of its children has."""

    #: The outputs have no time axis, so a `[batch, time]` mask weights entire examples.
    drops_time: bool = False
    takes_images: bool = False
    takes_sequences: bool = False
    #: `init` returns existing arrays, which must not be compiled into a program as constants.
    has_initial_weights: bool = False
    #: Shifting a sequence within its padding changes the outputs, so containers right-pad the input.
    needs_right_padding: bool = False

    @property
    def prefers_data_parallelism(self) -> bool:
        """Whether the layer trains faster on a CPU with the batch sharded over the cores."""
        return self.takes_images or self.takes_sequences


def merge_traits(layers: Iterable["Layer"]) -> LayerTraits:
    return LayerTraits(*map(any, zip(*(layer.traits for layer in layers), strict=True)))


class Layer:
    """A pair of pure functions: `init`, and either `apply` or `apply_with_context`.

    A subclass defines one of the last two, and the other is derived from it. A layer that can process a
    sequence incrementally also defines `init_carry` and `step`.
    """

    traits = LayerTraits()
    #: Whether `apply_with_context` keeps the sequences of a packed row independent.
    supports_packing = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if {"apply", "apply_with_context"} & vars(base).keys())
        if owner is not cls and issubclass(owner, Layer):
            return
        has_context_method = "apply_with_context" in vars(owner)
        descriptor = vars(owner)["apply_with_context" if has_context_method else "apply"]

        @with_scope
        def apply_with_context(
            self: Layer, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
        ) -> LayerOutput:
            method: Any = descriptor.__get__(self, cls) if hasattr(descriptor, "__get__") else descriptor
            if not has_context_method:
                return call_apply(self, method, params, model_state, x, context, isinstance(self, Pointwise))
            if context.segment_ids is not None and not self.supports_packing:
                raise TensortreeError(
                    f"{type(self).__name__} does not support segment_ids: it would mix the sequences of a "
                    "packed row. Give each row one sequence, padded under a mask."
                )
            result: LayerOutput = method(params, model_state, x, context)
            return result

        cls.apply_with_context = apply_with_context  # type: ignore[method-assign]
        if "apply" not in vars(owner):
            cls.apply = derive_apply(apply_with_context)  # type: ignore[method-assign]

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        """Return `(params, model_state)` for inputs shaped like the batch `x`."""
        return {}, {}

    def apply(
        self,
        params: PyTree,
        model_state: PyTree,
        x: PyTree,
        *,
        key: jax.Array | None,
        train: bool,
        mask: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> tuple[PyTree, PyTree]:
        """Return `(y, model_state)` for the batch `x`. `ApplyContext` describes the keyword arguments."""
        raise NotImplementedError(f"{type(self).__name__} needs a method apply or apply_with_context")

    @with_scope
    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        """Return `(y, model_state, aux_losses)`. Each auxiliary loss is a scalar or a `[batch]` array."""
        # Reached only if `apply` is missing or is an attribute of the instance.
        return call_apply(self, self.apply, params, model_state, x, context, isinstance(self, Pointwise))

    def init_carry(self, params: PyTree, batch_size: int, length: int) -> PyTree:
        """Return the initial carry of `step`, with capacity for `length` time steps."""
        raise TensortreeError(f"{type(self).__name__} cannot step through a sequence")

    def step(self, params: PyTree, model_state: PyTree, x: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        """Return `(y, carry)` for the next time steps `x`, `[batch, time, ...]`, in evaluation mode."""
        raise TensortreeError(f"{type(self).__name__} cannot step through a sequence")

    def without_relu(self) -> "Layer | None":
        """Return a copy without the final relu, or None if the layer does not end in one."""
        return None

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name != "traits")
        return f"{type(self).__name__}({settings})"


class Pointwise(Layer):
    """A layer that treats each time step independently in evaluation. It needs no carry to step."""

    supports_packing = True

    def init_carry(self, params: PyTree, batch_size: int, length: int) -> PyTree:
        return None

    def step(self, params: PyTree, model_state: PyTree, x: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        return self.apply(params, model_state, x, key=None, train=False)[0], carry


class Stateless(Layer):
    """A layer that is a function of its input alone."""

    def __call__(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    @with_scope
    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        if not hasattr(x, "shape"):
            hint = ". For a table, give the Trainer its data's preprocess." * isinstance(x, dict)
            raise TensortreeError(f"{type(self).__name__} needs one array, found a {type(x).__name__}{hint}")
        return self(x), model_state, {}


def as_layer(name: str, layer: object) -> Layer:
    """Return `layer` as a `Layer`, with the defaults for the methods that it lacks."""
    if isinstance(layer, Layer):
        return layer
    if (library := get_library_name(layer)) and not isinstance(layer, type):
        raise TensortreeError(f"{name}: wrap this {type(layer).__name__} as nn.from_{library}(module)")
    members = {key: getattr(layer, key) for key in vars(Layer) if key[0] != "_" and hasattr(layer, key)}
    if isinstance(layer, type) or "init" not in members or not {"apply", "apply_with_context"} & set(members):
        hint = "nn.Activation(function) and nn.from_function(apply, params) wrap a function."
        hint = f"Instantiate it: {layer.__name__}()." if isinstance(layer, type) else hint
        hint = "Unpack the sequence: *layers." if isinstance(layer, list | tuple) else hint
        raise TensortreeError(f"{name}: expected a layer, such as nn.Dense(10), found {layer!r}. {hint}")
    namespace = {key: staticmethod(value) if callable(value) else value for key, value in members.items()}
    adapted: Layer = type(type(layer).__name__, (Layer,), namespace)()
    return adapted


def get_library_name(module: object) -> str | None:
    """Return "flax" or "equinox" for a module or module class of that library, and otherwise None."""
    module_class = module if isinstance(module, type) else type(module)
    bases = (base for base in module_class.__mro__ if base.__name__ == "Module")
    packages = (base.__module__.partition(".")[0] for base in bases)
    return next((package for package in packages if package in ("flax", "equinox")), None)
