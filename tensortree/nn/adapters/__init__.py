"""Adapters for functions and other libraries' modules. Equinox and Flax are imported on demand."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensortree.errors import TensortreeError
from tensortree.nn.adapters.function import FunctionAdapter
from tensortree.nn.layer import Layer, get_library_name
from tensortree.tree.leaves import PyTree

if TYPE_CHECKING:
    from tensortree.nn.adapters.equinox import EquinoxAdapter
    from tensortree.nn.adapters.linen import LinenAdapter
    from tensortree.nn.adapters.nnx import NnxAdapter


def from_function(apply: Callable[..., PyTree], params: PyTree) -> Layer:
    """Return a model that computes `apply(params, x)` and starts from `params`, which may be any pytree.

    Functions, strings and booleans in `params` are static: they stay out of the training state.
    Every path trains independently, so to tie two weights, use one leaf twice in `apply`.
    """
    return FunctionAdapter(apply, params)


def from_equinox(module: object, state: PyTree = None, *, batched: bool = False) -> "EquinoxAdapter":
    """Return a model for an Equinox module, which takes one example or, with `batched`, a batch.

    `state` is the result of `make_with_state`; the module is then called as `module(x, state)`.
    The model's `restore(params, model_state)` returns the trained module and state.
    """
    if get_library_name(module) != "equinox" or isinstance(module, type):
        raise TensortreeError(f"from_equinox: expected an instance of equinox.Module, found {module!r:.80}")
    from tensortree.nn.adapters.equinox import EquinoxAdapter

    return EquinoxAdapter(module, state, batched)


def from_flax(module: object) -> "LinenAdapter | NnxAdapter":
    """Return a model for a linen or NNX module. Variables other than parameters are its `model_state`.

    The model's `restore(params, model_state)` returns the trained NNX module, or the linen variables.
    """
    if get_library_name(module) != "flax" or isinstance(module, type):
        raise TensortreeError(f"from_flax: expected an instance of a Flax module, found {module!r:.80}")
    from flax import linen

    if isinstance(module, linen.Module):
        from tensortree.nn.adapters.linen import LinenAdapter

        return LinenAdapter(module)
    from tensortree.nn.adapters.nnx import NnxAdapter

    return NnxAdapter(module)
