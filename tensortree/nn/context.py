"""The inputs of a forward pass other than the variables and `x`, and its auxiliary losses."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.errors import TensortreeError
from tensortree.ops.random import derive_key
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree
from tensortree.validation import get_signature

type AuxLosses = dict[str, jax.Array]
type LayerOutput = tuple[PyTree, PyTree, AuxLosses]


@dataclasses.dataclass(frozen=True)
class ApplyContext:
    """The inputs of a forward pass other than the variables and `x`.

    `mask` is `[batch]` or `[batch, time]`, and 0 at padding. Tokens of a row with equal `segment_ids` form
    one sequence. `positions` overrides each token's index in its sequence. `frozen_paths` holds the paths
    of the frozen parameters, relative to the layer.
    """

    key: jax.Array | None = None
    train: bool = False
    mask: jax.Array | None = None
    segment_ids: jax.Array | None = None
    positions: jax.Array | None = None
    frozen_paths: frozenset[str] = frozenset()

    def for_child(self, name: str) -> "ApplyContext":
        """Return the context of the child layer whose parameters are under `name`."""
        prefix = f"{name}/"
        paths = {path[len(prefix) :] for path in self.frozen_paths if f"{path}/".startswith(prefix)}
        key = None if self.key is None else derive_child_key(self.key, name)
        return dataclasses.replace(self, key=key, frozen_paths=frozenset(paths))

    def is_frozen(self, params: PyTree, path: str = "") -> bool:
        """Return whether all parameters under `path` are frozen. Without any, its parent decides."""
        if not self.frozen_paths:
            return False
        paths = {name for name, leaf in flatten(params).items() if leaf is not None}
        while path and not any(name.startswith(f"{path}/") for name in paths):
            path = path.rpartition("/")[0]
        paths = {name for name in paths if not path or name.startswith(f"{path}/")}
        return bool(paths) and paths <= self.frozen_paths


def derive_child_key(key: jax.Array, name: str) -> jax.Array:
    """Derive a key from the child's name alone, so that adding a layer changes no other layer's key."""
    return derive_key(key, np.uint32(zlib.crc32(name.encode())))


def sum_aux_losses(collections: Iterable[AuxLosses]) -> AuxLosses:
    """Merge dicts of auxiliary losses, and sum the values of equal names."""
    totals: AuxLosses = {}
    for losses in collections:
        for name, loss in losses.items():
            totals[name] = totals[name] + loss if name in totals else loss
    return totals


def validate_aux_losses(layer_name: str, losses: object, x: PyTree) -> None:
    if not isinstance(losses, dict):
        raise TensortreeError(f"{layer_name}: aux_losses must be a dict, found a {type(losses).__name__}")
    for name, loss in losses.items():
        if np.shape(loss) not in [(), *(np.shape(leaf)[:1] for leaf in jax.tree.leaves(x))]:
            raise TensortreeError(
                f"{layer_name}: the auxiliary loss {name!r} must be a scalar or have shape [batch], found "
                f"shape {np.shape(loss)}. Reduce it over the other axes."
            )


def compute_positions(valid: jax.Array | None, segment_ids: jax.Array | None) -> jax.Array | None:
    """Return each token's index among the valid tokens of its segment, or None if both inputs are None."""
    if segment_ids is None:
        return None if valid is None else jnp.maximum(jnp.cumsum(valid, 1) - 1, 0)
    is_earlier = jnp.tri(segment_ids.shape[1], k=-1, dtype=bool) & compare_segments(segment_ids)
    return (is_earlier if valid is None else is_earlier & valid[:, None]).sum(-1)


def compare_segments(segment_ids: jax.Array) -> jax.Array:
    """Return `[batch, time, time]` booleans, true for two tokens of the same segment."""
    return segment_ids[:, :, None] == segment_ids[:, None]


def select_packing_arguments(
    layer_name: str,
    function: Callable[..., object],
    input_count: int,
    x: PyTree,
    context: ApplyContext,
    is_pointwise: bool = False,
) -> dict[str, jax.Array]:
    """Return `segment_ids` and `positions` if `function` names them. Raise an error if one is lost."""
    parameters = get_optional_inputs(function, input_count)
    segment_ids, positions = context.segment_ids, context.positions
    if not is_pointwise and (segment_ids is not None or positions is not None):
        name = "positions" if segment_ids is None else "segment_ids"
        if name not in parameters:
            raise TensortreeError(
                f"{layer_name} has no argument {name}, so it would ignore the batch's {name}. Add the "
                "argument, or subclass nn.Pointwise if the layer treats each time step independently."
            )
    if positions is None and "positions" in parameters:
        has_time_mask = context.mask is not None and context.mask.ndim == 2
        positions = compute_positions(jnp.asarray(context.mask) != 0 if has_time_mask else None, segment_ids)
    arguments = {}
    for name, value in {"segment_ids": segment_ids, "positions": positions}.items():
        if value is not None and name in parameters:
            arguments[name] = value
        elif parameters.get(name):  # a required argument: each row is one sequence
            shape = jax.tree.leaves(x)[0].shape[:2]
            arguments[name] = jnp.broadcast_to(jnp.arange(shape[1]) if name == "positions" else 1, shape)
    return arguments


def get_optional_inputs(function: Callable[..., object], input_count: int) -> dict[str, bool]:
    """Return `{name: is_required}` for the parameters after `input_count` with no default other than None."""
    try:
        parameters = list(get_signature(function).parameters.values())
    except ValueError:  # a built-in function may have no signature
        return {}
    return {
        parameter.name: parameter.default is parameter.empty
        for index, parameter in enumerate(parameters)
        if index >= input_count or parameter.kind is parameter.KEYWORD_ONLY
        if parameter.default is None or parameter.default is parameter.empty
    }
